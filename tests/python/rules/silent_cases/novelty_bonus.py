"""Random network distillation: a predictor learns to match a fixed random target.
The optimizer is given the whole module, and detach keeps the target fixed."""

import torch
from torch import nn

torch.manual_seed(0)


class Novelty(nn.Module):
    def __init__(self):
        super().__init__()
        self.target = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 4))
        self.predictor = nn.Sequential(nn.Linear(6, 24), nn.ReLU(), nn.Linear(24, 4))

    def forward(self, state):
        return (self.predictor(state) - self.target(state).detach()).square().mean(1)


model = Novelty()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(25):
    loss = model(torch.randn(64, 6)).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.4f}")
# may be meant: no_gradient
