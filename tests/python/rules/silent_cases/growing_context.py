"""Lengthens the training sequences by a few positions at every step.
Each step's tensors are larger than the last step's, and none outlives its successor."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Conv1d(4, 24, 3, padding=1), nn.ReLU(), nn.Conv1d(24, 4, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
for step in range(25):
    x = torch.randn(16, 4, 16 + 8 * step)
    guess = model(x)
    loss = F.mse_loss(guess, x.roll(1, 2))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.4f}")
