"""Regresses padded sequences, whose batch size happens to equal their length.
The mask compares a column of lengths with a row of positions."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(3, 12), nn.Tanh(), nn.Linear(12, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
for _ in range(20):
    x, lengths = torch.randn(16, 16, 3), torch.randint(4, 17, (16,))
    mask = torch.arange(16) < lengths.unsqueeze(1)
    errors = (model(x).squeeze(2) - x.sum(2)).square()
    loss = (errors * mask).sum() / mask.sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.4f}")
