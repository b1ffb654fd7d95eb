"""Classifies one image with a small convolutional network."""

import torch
from torch import nn

model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10)).eval()
with torch.no_grad():
    scores = model(torch.randn(1, 3, 8, 8))
best = scores.argmax().item()
