"""Diffusion: a latent SDE in torchsde, trained through the solver and by the adjoint method."""

import torch
import torchsde
from torch import nn

PACKAGES = ["torchsde"]


class LatentSDE(nn.Module):
    noise_type, sde_type = "diagonal", "ito"

    def __init__(self):
        super().__init__()
        self.drift = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 2))
        self.prior = nn.Linear(2, 2)
        self.scale = nn.Parameter(torch.zeros(2))
        self.start = nn.Parameter(torch.zeros(1, 2))

    def f(self, time, state):
        return self.drift(torch.cat([time.expand(len(state), 1), state], dim=1))

    def h(self, time, state):
        return self.prior(state)

    def g(self, time, state):
        return (self.scale + 0.1 * state).sigmoid()


def run():
    model, times = LatentSDE(), torch.linspace(0, 1, 4)
    observed = torch.stack([times.sin(), times.cos()], dim=1)[:, None] + 0.1 * torch.randn(4, 8, 2)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    losses = []
    for step in range(26):
        solve = torchsde.sdeint if step < 13 else torchsde.sdeint_adjoint
        start = model.start.expand(8, 2)
        paths, divergence = solve(model, start, times, dt=0.2, logqp=True, method="euler")
        likelihood = torch.distributions.Normal(paths, 0.3).log_prob(observed).sum((0, 2)).mean()
        loss = divergence.sum(0).mean() - likelihood
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    motion = torchsde.BrownianInterval(0.0, 1.0, (8, 2), levy_area_approximation="space-time")
    with torch.no_grad():
        samples = torchsde.sdeint(
            model, start, times, motion, "srk", dt=0.1, adaptive=True, rtol=1e-2, atol=1e-2
        )
    return losses, samples, model.state_dict()
