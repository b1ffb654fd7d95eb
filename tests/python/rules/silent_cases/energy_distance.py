"""Trains a one-dimensional generator by the energy distance.
Every generated sample is meant to meet every real one."""

import torch
from torch import nn

torch.manual_seed(0)
generator = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 1))
optimizer = torch.optim.Adam(generator.parameters(), lr=0.03)
for _ in range(25):
    fake, real = generator(torch.randn(48, 3)), 2 + 0.5 * torch.randn(48)
    loss = 2 * (fake - real).abs().mean() - (fake - fake.T).abs().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.4f}")
# may be meant: broadcast
