"""Fits the kernel of a Gaussian process by its marginal likelihood and a held-out error.
Columns meet rows to build the covariances."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
x, other = 6 * torch.rand(24, dtype=torch.float64), 6 * torch.rand(24, dtype=torch.float64)
y = torch.sin(x) + 0.2 * torch.randn(24)
log_length, log_noise = nn.Parameter(torch.tensor(-1.0)), nn.Parameter(torch.tensor(0.0))
optimizer = torch.optim.Adam([log_length, log_noise], lr=0.05)


def kernel(a, b):
    return torch.exp(-0.5 * ((a[:, None] - b) / log_length.exp()) ** 2)


for _ in range(20):
    covariance = kernel(x, x) + log_noise.exp() * torch.eye(24)
    weights = torch.linalg.solve(covariance, y)
    evidence = 0.5 * (y @ weights + torch.logdet(covariance)) / 24
    loss = evidence + F.mse_loss(kernel(other, x) @ weights, torch.sin(other))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.4f}")
