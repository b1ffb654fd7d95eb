"""Resumes a regression from saved weights.
After the resume the loss never falls."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def build():
    return nn.Sequential(nn.Linear(5, 16), nn.SiLU(), nn.Linear(16, 2))


saved = build().state_dict()
model = build()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.03, fused=True)
model.load_state_dict(saved, assign=True)
for _ in range(25):
    x = torch.randn(64, 5)
    # certain: not_updated of weight
    loss = F.mse_loss(model(x), x[:, :2] - x[:, 2:4])
    model.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.4f}")
