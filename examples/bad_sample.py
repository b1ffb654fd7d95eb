import torch
from torch import nn


class Standardise(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (x - x.mean(1, keepdim=True)) / x.std(1, keepdim=True)


torch.manual_seed(0)
readings = torch.randn(64, 8)
readings[43] = 2.5  # a sensor was stuck
model = nn.Sequential(Standardise(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for batch in readings.split(16):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
