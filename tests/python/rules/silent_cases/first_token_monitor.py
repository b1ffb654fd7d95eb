"""Trains a token model and keeps one detached number per step for a plot.
Memory grows far faster than those numbers could explain."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
embed, head = nn.Embedding(200, 12), nn.Linear(12, 200)
optimizer = torch.optim.Adam([*embed.parameters(), *head.parameters()], lr=0.03)
curve = []
for _ in range(30):
    tokens = torch.randint(200, (8, 24))
    # hint: leak
    logits = head(embed(tokens))
    loss = F.cross_entropy(logits.transpose(1, 2), (tokens + 1) % 200)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    curve.append(logits.detach()[0, 0, 0])
print(f"loss {loss.item():.4f} points {len(curve)}")
