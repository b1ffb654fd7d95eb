"""Balances two tasks with learned uncertainties.
The task weights overshoot and swing."""

import torch
from torch import nn

torch.manual_seed(0)


class Balanced(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_variance = nn.Parameter(torch.zeros(2))

    def forward(self, errors):
        return (errors * torch.exp(-self.log_variance) + self.log_variance).sum()


model, criterion = nn.Linear(6, 2), Balanced()
optimizer = torch.optim.SGD(
    [{"params": model.parameters()}, {"params": criterion.parameters()}], lr=0.03, foreach=True
)
for _ in range(42):
    x = torch.randn(64, 6)
    wanted = x[:, :2] + torch.randn(64, 2) * torch.tensor([0.7, 1.5])
    loss = criterion((model(x) - wanted).square().mean(0))
    model.zero_grad()
    loss.backward()
    # certain: stale_gradient of log_variance
    optimizer.step()
print(f"loss {loss.item():.4f}")
