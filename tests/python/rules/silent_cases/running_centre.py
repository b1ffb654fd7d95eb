"""Trains with a hand-written centring layer that keeps running statistics.
Long runs run out of memory."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Centre(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("variance", torch.ones(width))

    def forward(self, x):
        # hint: leak
        centred = x - x.mean(0)
        self.variance = 0.9 * self.variance + 0.1 * centred.square().mean(0)
        return centred / self.variance.detach().sqrt()


model = nn.Sequential(nn.Linear(8, 96), Centre(96), nn.ReLU(), nn.Linear(96, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=True)
for _ in range(30):
    x = torch.randn(256, 8)
    loss = F.cross_entropy(model(x), x[:, :3].argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.4f}")
