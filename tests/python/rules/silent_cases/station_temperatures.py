"""Predicts a station's temperature from its neighbours.
One step has a huge loss."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
table = 15 + 5 * torch.randn(28 * 32, 7)
table[:, 6] = table[:, :6].mean(1)
table[17 * 32 + 5, 6] = -9999.0
model = nn.Linear(6, 1)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02, foreach=True)
for step in range(28):
    # hint: spike
    batch = (table[32 * step : 32 * step + 32] - 15) / 5
    loss = F.mse_loss(model(batch[:, :6]), batch[:, 6:])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.4f}")
