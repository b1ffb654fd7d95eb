"""Keeps every gradient as a view of one bucket, as large trainers do.
zero_grad is never called; one fill clears the bucket."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 16), nn.GELU(), nn.Linear(16, 2))
sizes = [p.numel() for p in model.parameters()]
bucket = torch.zeros(sum(sizes))
for p, part in zip(model.parameters(), bucket.split(sizes), strict=True):
    p.grad = part.view_as(p)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)
for _ in range(20):
    for x in torch.randn(2, 32, 6):
        loss = F.mse_loss(model(x), x[:, :2])
        loss.backward()
    bucket.div_(2)
    optimizer.step()
    bucket.fill_(0.0)
print(f"loss {loss.item():.4f}")
