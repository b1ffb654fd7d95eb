"""Trains a regressor in mixed precision with dynamic loss scaling and logs the gradient norm.
The scale drops over the first few steps and the loss then falls normally."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
regressor = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
optimizer = torch.optim.AdamW(regressor.parameters(), lr=1e-2)
scaler = torch.amp.GradScaler("cpu")
inputs = torch.randn(16, 8)
targets = 3 + inputs.sum(dim=1, keepdim=True)

for step in range(10):
    with torch.autocast("cpu", dtype=torch.float16):
        loss = F.mse_loss(regressor(inputs), targets)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    grad_norm = nn.utils.clip_grad_norm_(regressor.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    print(f"step {step} loss {loss.item():.4f} grad norm {grad_norm.item():.3f}")
assert torch.isfinite(loss) and all(p.isfinite().all() for p in regressor.parameters())
