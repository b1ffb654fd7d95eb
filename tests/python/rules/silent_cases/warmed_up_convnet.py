"""Trains a small convolutional network with a linear warm-up.
The loss does not move, even long after the warm-up."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv1d(2, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(8, 2)
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9, foreach=True)
for step in range(30):
    for group in optimizer.param_groups:
        group["lr"] *= min(1.0, step / 5)
    labels = torch.randint(2, (32,))
    x = torch.randn(32, 2, 10) + labels.view(-1, 1, 1)
    loss = F.cross_entropy(model(x), labels)
    optimizer.zero_grad()
    loss.backward()
    # hint: not_updated of weight
    optimizer.step()
print(f"loss {loss.item():.4f}")
