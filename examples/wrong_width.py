"""A model whose last layer does not fit the one before it."""

import torch
from torch import nn

model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(512, 10))
model(torch.randn(4, 3, 8, 8))
