"""Regresses durations with a hand-written Gaussian likelihood in float64.
The predicted mean is flat and the predicted spread is wide."""

import torch
from torch import nn

torch.manual_seed(0)


def likelihood(mean, log_std, seen):
    # hint: broadcast
    z = (seen - mean) * torch.exp(-log_std)
    terms = 0.5 * z.pow(2) + log_std
    return terms.clamp(max=50).sum() / terms.numel()


model = nn.Sequential(nn.Linear(5, 16), nn.ELU(), nn.Linear(16, 2)).double()
optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05)
for _ in range(30):
    x = torch.randn(40, 5, dtype=torch.float64)
    duration = x[:, 0] - x[:, 1] + 0.6 * torch.randn(40)
    mean, log_std = model(x).chunk(2, dim=1)
    loss = likelihood(mean, log_std, duration)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.4f}")
