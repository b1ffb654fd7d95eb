"""Computes attention scores late in a long document in full (a) or mixed (b) precision.
The two runs disagree by far more than ordinary rounding."""

import sys

import torch
from torch import nn


class RotaryScorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.query_key = nn.Linear(16, 32)
        self.register_buffer("rates", 100.0 ** -torch.linspace(0, 1, 8)[None, :])

    def rotate(self, x, angles):
        low, high = x.float().chunk(2, dim=-1)
        cos, sin = angles.cos(), angles.sin()  # they part
        return torch.cat([low * cos - high * sin, low * sin + high * cos], dim=-1)

    def forward(self, x, positions):
        q, k = self.query_key(x).chunk(2, dim=-1)
        column = positions.float()[:, None]
        angles = column @ self.rates
        return self.rotate(q, angles) @ self.rotate(k, angles).T


torch.manual_seed(0)
scorer = RotaryScorer().eval()
hidden, positions = torch.randn(6, 16), torch.arange(5000, 5006)
with torch.no_grad(), torch.autocast("cpu", dtype=torch.bfloat16, enabled=sys.argv[1] == "b"):
    scores = scorer(hidden, positions)
print(scores.float()[-1])
