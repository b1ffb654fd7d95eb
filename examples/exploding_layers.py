"""Trains with a learning rate that is too high, until the values overflow."""

import torch
from torch import nn

torch.manual_seed(0)
blocks = [nn.Sequential(nn.Linear(32, 32), nn.GELU()) for _ in range(3)]
model = nn.Sequential(*blocks, nn.Linear(32, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
for step in range(100):
    optimizer.param_groups[0]["lr"] = 0.05 * step
    x = torch.randn(64, 32)
    loss = nn.functional.mse_loss(model(x), x[:, :1] * x[:, 1:2] + 2)
    optimizer.zero_grad()
    torch.autograd.backward(loss)
    optimizer.step()
    if loss.isnan():
        break
