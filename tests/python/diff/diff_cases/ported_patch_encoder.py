"""Runs a patch encoder as first written (a) and as ported with extra logging (b).
The weights are the same, but the two runs print slightly different features."""

import sys

import torch
from torch import nn


class PatchEncoder(nn.Module):
    def __init__(self, ported):
        super().__init__()
        self.ported = ported
        self.patches = nn.Conv2d(3, 16, 4, stride=4, bias=False)
        self.project = nn.Linear(16, 16, bias=False)
        self.norm = nn.LayerNorm(16) if ported else nn.LayerNorm(16, eps=1e-6)
        self.mlp = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))

    def forward(self, image):
        tokens = self.patches(image).flatten(2).transpose(1, 2)
        if self.ported:
            tokens = tokens.contiguous().clone()
            print("mean patch magnitude", tokens.abs().mean().item())
        tokens = self.project(tokens)
        tokens = self.norm(tokens)  # they part
        return self.mlp(tokens).mean(dim=1)


torch.manual_seed(0)
encoder = PatchEncoder(ported=sys.argv[1] == "b").eval()
with torch.no_grad():
    features = encoder(0.1 * torch.randn(2, 3, 8, 8))
print(features)
