"""One model before and after a port, which added logging and lost an argument."""

import sys

import torch
from torch import nn

ported = sys.argv[1] == "new"
torch.manual_seed(0)
project = nn.Linear(16, 16)
norm = nn.LayerNorm(16) if ported else nn.LayerNorm(16, eps=1e-6)

hidden = project(torch.randn(4, 16))
if ported:
    print("mean size", hidden.abs().mean().item())
print("score", norm(hidden.contiguous()).exp().sum().item())
