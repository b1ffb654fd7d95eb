"""Trains a recurrent net on a long wave by truncated backpropagation and plain descent.
The loss swings instead of settling."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.ModuleDict({"cell": nn.GRUCell(1, 8), "out": nn.Linear(8, 1)})
wave = torch.sin(0.4 * torch.arange(101.0).view(-1, 1, 1) + 6 * torch.rand(1, 16, 1))
hidden = torch.zeros(16, 8)
for start in range(0, 100, 4):
    hidden, loss = hidden.detach(), 0
    for t in range(start, start + 4):
        hidden = model["cell"](wave[t], hidden)
        loss = loss + F.mse_loss(model["out"](hidden), wave[t + 1]) / 4
    loss.backward()
    for p in model.parameters():
        # certain: stale_gradient of weight
        p.data.add_(p.grad.data, alpha=-0.4)
    map(lambda p: p.grad.zero_(), model.parameters())
print(f"loss {loss.item():.4f}")
