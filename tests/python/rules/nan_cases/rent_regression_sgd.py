"""Fits a linear model of rent against floor area and building age.
The logged loss grows for a while, then reads inf, and finally nan."""

import torch
import torch.nn.functional as F
from torch import nn


class RentModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 1)

    def forward(self, features):
        return self.linear(features).squeeze(1)


torch.manual_seed(0)
features = torch.rand(64, 2) * torch.tensor([28.0, 9.0])
rent = features @ torch.tensor([3.0, -1.0]) + torch.randn(64)
model = RentModel()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(101):
    predicted = model(features)
    loss = F.mse_loss(predicted, rent)  # origin: aten::mse_loss forward
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 20 == 0:
        print(f"step {step} loss {loss.item():.4g}")
