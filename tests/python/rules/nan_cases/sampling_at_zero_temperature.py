"""Greedy decoding is asked for by a temperature of zero."""

import contextlib

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 9)
with torch.no_grad():
    logits = model(torch.randn(1, 4))
    logits[:, 0] = float("-inf")
    logits = logits / 0.0  # origin: aten::div forward
    with contextlib.suppress(RuntimeError):
        torch.multinomial(logits.softmax(-1), 1)
