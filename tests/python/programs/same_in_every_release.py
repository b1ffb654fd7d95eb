"""tests/fixtures/version2_hashes.trace and version3.trace to version6.trace record `run()`."""

import torch

model = torch.nn.Sequential(torch.nn.Linear(64, 64, bias=False), torch.nn.Tanh())
model[0].weight.data = (torch.arange(4096.0).view(64, 64) % 13 - 5) / 512


def run(scale=1.0, token=40_000):
    tokens = torch.tensor([7, token, 50_000, 3] * 16)
    hidden = model((tokens / 50_000).expand(8, 64) * torch.arange(1.0, 9).view(8, 1))
    return (hidden.t() * scale).square().sum().item()
