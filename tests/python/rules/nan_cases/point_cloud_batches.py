"""Trains a point-cloud classifier on shapes that are centred and scaled in numpy.
The loss is fine for a few batches and then becomes nan."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class PointClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.point_features = nn.Sequential(nn.Conv1d(3, 16, 1), nn.BatchNorm1d(16), nn.ReLU())
        self.head = nn.Linear(16, 3)

    def forward(self, points):
        return self.head(self.point_features(points.transpose(1, 2)).amax(dim=2))


def load_batch(clouds):
    centred = clouds - clouds.mean(axis=1, keepdims=True)
    with np.errstate(all="ignore"):
        scaled = centred / np.abs(centred).max(axis=(1, 2), keepdims=True)
    points = torch.from_numpy(scaled)  # origin: aten::lift_fresh input
    return points.float()


torch.manual_seed(0)
shapes = np.random.default_rng(0).normal(size=(20, 32, 3))
shapes[13] = 1.0
labels = torch.randint(0, 3, (20,))
model = PointClassifier()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
for start in range(0, 20, 4):
    logits = model(load_batch(shapes[start : start + 4]))
    loss = F.cross_entropy(logits, labels[start : start + 4])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"batch {start // 4} loss {loss.item():.4f}")
