"""Keeps each step's validation loss, and with it the graph that led to that loss."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 1024), nn.Tanh(), nn.Linear(1024, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
validation = torch.randn(256, 64)
history = []
for _ in range(20):
    torch.autograd.backward(model(torch.randn(32, 64)).square().mean())
    optimizer.step()
    optimizer.zero_grad()
    history.append(model(validation).square().mean())
