"""Filtered logits are -inf, and are sorted, printed and sampled from."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 20)
with torch.no_grad():
    for _ in range(3):
        logits = model(torch.randn(2, 4))
        logits = logits.masked_fill(logits < logits.topk(5).values[:, -1:], -torch.inf)
        ordered = logits.sort(descending=True).values
        print(ordered.log_softmax(-1), logits.numpy().shape, ordered[0, -1].item())
        print(torch.multinomial(logits.softmax(-1), 1))
