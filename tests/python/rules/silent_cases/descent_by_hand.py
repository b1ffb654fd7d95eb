"""Fits a classifier in float64 with hand-written momentum.
The loss stays near log 3."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 3)).double()
velocity = [torch.zeros_like(p) for p in model.parameters()]
for _ in range(25):
    x = torch.randn(64, 6, dtype=torch.float64)
    loss = F.cross_entropy(model(x), x[:, :3].argmax(1))
    model.zero_grad()
    loss.backward()
    with torch.no_grad():
        for p, v in zip(model.parameters(), velocity, strict=True):
            v.mul_(0.9).add_(p.grad)
            # hint: not_updated of weight
            p = p - 0.1 * v
print(f"loss {loss.item():.4f}")
