"""Trains on short sequences and then on long ones, with a summed loss.
The sum jumps with the token count, and the gradient is divided by that count afterwards."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(10, 12), nn.Linear(12, 10))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for step in range(24):
    tokens = torch.randint(10, (8, 2 if step < 14 else 64)).flatten()
    loss = F.cross_entropy(model(tokens), (tokens + 1) % 10, reduction="sum")
    optimizer.zero_grad()
    loss.backward()
    for p in model.parameters():
        p.grad /= len(tokens)
    optimizer.step()
print(f"loss per token {loss.item() / len(tokens):.4f}")
# may be meant: spike
