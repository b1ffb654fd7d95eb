"""Diffusion: a neural ODE in torchdiffeq, with both kinds of backward pass, and an event."""

import torch
from torch import nn
from torchdiffeq import odeint, odeint_adjoint, odeint_event

PACKAGES = ["torchdiffeq"]


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 2))

    def forward(self, t, y):
        return self.net(y**3)


def run():
    rotation = torch.tensor([[-0.1, 2.0], [-2.0, -0.1]])
    times = torch.linspace(0, 3, 120)
    with torch.no_grad():
        truth = odeint(lambda t, y: y**3 @ rotation, torch.tensor([[2.0, 0.0]]), times)
    results = []
    for solve in odeint, odeint_adjoint:
        field = Field()
        optimizer = torch.optim.RMSprop(field.parameters(), lr=1e-3)
        for _ in range(22):
            starts = torch.randperm(len(times) - 4)[:10]
            targets = torch.stack([truth[starts + i] for i in range(4)])
            optimizer.zero_grad()
            predictions = solve(field, truth[starts], times[:4], rtol=1e-4, atol=1e-6)
            loss = (predictions - targets).abs().mean()
            loss.backward()
            optimizer.step()
            results.append(loss.item())
        results.append(field.state_dict())
    landing = odeint_event(
        lambda t, state: (state[1], torch.full_like(state[1], -9.8)),
        (torch.tensor([10.0]), torch.tensor([0.0])),
        torch.tensor(0.0),
        event_fn=lambda t, state: state[0],
    )
    return results, landing
