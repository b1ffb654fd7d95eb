"""Trains against a twelve-step projected gradient attack.
The attack's backward passes also fill the weights' gradients, which are then dropped."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.5)
for _ in range(12):
    x = torch.randn(48, 6)
    labels = (x[:, 0] > 0).long()
    delta = torch.zeros_like(x, requires_grad=True)
    for _ in range(12):
        model.zero_grad()
        F.cross_entropy(model(x + delta), labels).backward()
        delta.data = (delta.data + 0.02 * delta.grad.sign()).clamp(-0.1, 0.1)
        delta.grad.zero_()
    loss = F.cross_entropy(model(x + delta.detach()), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.4f}")
