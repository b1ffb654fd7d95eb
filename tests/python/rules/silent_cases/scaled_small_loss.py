"""Regresses tiny displacements under float16 autocast with a gradient scaler.
Without the scaler its gradients would be too small for float16."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))
optimizer = torch.optim.Adam(model.parameters(), lr=0.02, eps=1e-14)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)
for _ in range(25):
    x = torch.randn(128, 8)
    with torch.autocast("cpu", dtype=torch.float16):
        millimetres = model(x)
    loss = F.mse_loss(1e-3 * millimetres.float(), 1e-3 * x.roll(1, 1))
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
print(f"loss {loss.item():.3e} scale {scaler.get_scale()}")
