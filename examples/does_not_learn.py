"""Fits a turn and a shift to pairs of points. It raises nothing, but the angle never changes."""

import warnings

import torch
from torch import nn

warnings.simplefilter("ignore")


class Motion(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.angle = nn.Parameter(torch.tensor(0.3))
        self.shift = nn.Parameter(torch.zeros(2))

    def forward(self, points: torch.Tensor) -> torch.Tensor:
        cos, sin = self.angle.cos(), self.angle.sin()
        rotation = torch.tensor([[cos, -sin], [sin, cos]])
        return points @ rotation.T + self.shift


torch.manual_seed(0)
model = Motion()
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
for _ in range(40):
    before = torch.randn(32, 2)
    after = before.flip(1) * torch.tensor([-1, 1]) + 0.5
    loss = nn.functional.mse_loss(model(before), after)
    optimizer.zero_grad()
    torch.autograd.backward(loss)
    optimizer.step()
