"""Trains a denoiser and keeps a moving average of it in bfloat16 to save memory.
The averaged model is no better than an untrained one."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Linear(16, 16, bias=False)
average = copy.deepcopy(model).to(torch.bfloat16).requires_grad_(False)
first = average.weight.clone()
optimizer = torch.optim.Adam(model.parameters(), lr=0.001)
for _ in range(40):
    clean = torch.randn(128, 16)
    loss = F.mse_loss(model(clean + 0.3 * torch.randn(128, 16)), clean)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    with torch.no_grad():
        for kept, live in zip(average.parameters(), model.parameters(), strict=True):
            # hint: update_lost of weight
            kept.lerp_(live.to(kept.dtype), 0.001)
print(f"loss {loss.item():.4f} average moved {(average.weight - first).float().abs().mean():.2e}")
