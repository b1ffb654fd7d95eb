"""Trains a stack of twelve residual blocks for twenty steps, in mixed precision."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(16, 64, bias=False), nn.Linear(64, 16, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        update: torch.Tensor = self.down(self.up(x).relu())
        return x + update


model = nn.Sequential(*(Block() for _ in range(12)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(20):
    with torch.autocast("cpu"):
        loss = model(torch.randn(8, 16)).square().mean()
    torch.autograd.backward(loss)
    optimizer.step()
    model.zero_grad()
