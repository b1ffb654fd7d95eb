"""Trains a bfloat16 model through float32 master weights.
The working copy of the norm's weight stays at 1 until the master has moved far enough."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 2)).bfloat16()
masters = [p.detach().float().requires_grad_() for p in model.parameters()]
optimizer = torch.optim.AdamW(masters, lr=1e-4, fused=True)
for _ in range(40):
    x = torch.randn(64, 8)
    loss = F.mse_loss(model(x.bfloat16()).float(), x[:, :2])
    model.zero_grad()
    loss.backward()
    for master, p in zip(masters, model.parameters(), strict=True):
        master.grad = p.grad.float()
    optimizer.step()
    with torch.no_grad():
        for master, p in zip(masters, model.parameters(), strict=True):
            p.copy_(master)
print(f"loss {loss.item():.4f}")
