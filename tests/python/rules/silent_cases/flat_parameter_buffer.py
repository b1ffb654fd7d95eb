"""Keeps all weights as views of one flat buffer, as sharded trainers do.
The optimizer holds only the buffer."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 2))
flat = nn.Parameter(nn.utils.parameters_to_vector(model.parameters()).detach())
start = 0
for p in model.parameters():
    p.data = flat.data[start : start + p.numel()].view_as(p)
    start += p.numel()
optimizer = torch.optim.Adam([flat], lr=0.03)
for _ in range(25):
    x = torch.randn(64, 6)
    loss = F.mse_loss(model(x), x[:, :2] + x[:, 2:4])
    model.zero_grad()
    loss.backward()
    flat.grad = torch.cat([p.grad.flatten() for p in model.parameters()])
    optimizer.step()
print(f"loss {loss.item():.4f}")
