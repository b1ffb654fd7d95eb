"""Samples a regression's posterior by Langevin dynamics.
Every sample is kept on purpose, for the summary at the end."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(64, 32, bias=False)
x = torch.randn(256, 64)
y = x[:, :32] + 0.5 * torch.randn(256, 32)
optimizer = torch.optim.SGD(model.parameters(), lr=5e-4, weight_decay=1.0)
chain = []
for _ in range(30):
    loss = 0.5 * (model(x) - y).square().sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    with torch.no_grad():
        model.weight.add_(torch.randn_like(model.weight), alpha=1e-3**0.5)
    chain.append(model.weight.detach().clone())
print(f"spread {torch.stack(chain).std(0).mean():.4f}")
# may be meant: leak
