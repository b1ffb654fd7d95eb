"""Meta-learns a starting point for sine regression with first-order MAML.
The fast weights are detached copies, and their gradients are handed back by hand."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def gradients(weights, phase):
    x = 4 * torch.rand(32, 1) - 2
    loss = F.mse_loss(torch.func.functional_call(model, weights, (x,)), torch.sin(x + phase))
    return loss, torch.autograd.grad(loss, list(weights.values()))


for _ in range(25):
    phase = torch.rand(())
    fast = {name: p.detach().clone().requires_grad_() for name, p in model.named_parameters()}
    _, inner = gradients(fast, phase)
    fast = {name: w - 0.05 * g for (name, w), g in zip(fast.items(), inner, strict=True)}
    loss, outer = gradients(fast, phase)
    for p, g in zip(model.parameters(), outer, strict=True):
        p.grad = g
    optimizer.step()
    optimizer.zero_grad()
print(f"loss {loss.item():.4f}")
