"""Solves u' = -u with a small network and L-BFGS.
The closure runs many times within each step and adds two backward passes together."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(1, 10), nn.Tanh(), nn.Linear(10, 1)).double()
optimizer = torch.optim.LBFGS(
    model.parameters(), max_iter=3, history_size=3, line_search_fn="strong_wolfe"
)
grid = torch.linspace(0, 2, 24, dtype=torch.float64).unsqueeze(1)


def closure():
    optimizer.zero_grad(set_to_none=False)
    t = grid.clone().requires_grad_()
    u = model(t)
    (slope,) = torch.autograd.grad(u.sum(), t, create_graph=True)
    residual = (slope + u).square().mean()
    residual.backward()
    boundary = (model(grid[:1]) - 1).square().mean()
    boundary.backward()
    return (residual + boundary).detach()


for _ in range(12):
    loss = optimizer.step(closure)
print(f"loss {loss.item():.2e}")
