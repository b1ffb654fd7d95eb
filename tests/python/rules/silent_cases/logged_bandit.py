"""Learns a reward model from logged actions, weighted by inverse propensity.
Once, the loss leaps by orders of magnitude."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
propensities = 0.2 + 0.6 * torch.rand(26, 48, dtype=torch.float64)
propensities[14, 9] = 1e-6
model = nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 1)).double()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(26):
    x = torch.randn(48, 5, dtype=torch.float64)
    clicked = torch.bernoulli(torch.sigmoid(2 * x[:, 0]))
    propensity = propensities[step]
    # hint: spike
    weight = 1 / propensity
    errors = F.binary_cross_entropy_with_logits(model(x)[:, 0], clicked, reduction="none")
    loss = (weight * errors).mean()
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
print(f"loss {loss.item():.4f}")
