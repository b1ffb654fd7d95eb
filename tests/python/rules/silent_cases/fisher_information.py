"""Estimates the diagonal Fisher information of a given model, for pruning.
There are many backward passes and, rightly, no update."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 3)).eval()
fisher = {name: torch.zeros_like(p) for name, p in model.named_parameters()}
for _ in range(24):
    logits = model(torch.randn(1, 6))
    label = torch.multinomial(logits.detach().softmax(1), 1)[0]
    model.zero_grad()
    F.cross_entropy(logits, label).backward()
    for name, p in model.named_parameters():
        fisher[name] += p.grad.square() / 24
print(f"trace {sum(f.sum() for f in fisher.values()):.4f}")
# may be meant: not_updated
