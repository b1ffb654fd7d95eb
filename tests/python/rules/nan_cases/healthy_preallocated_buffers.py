"""Trains a ranking head through a preallocated buffer, with deterministic algorithms on.
The loss stays finite throughout."""

import torch
import torch.nn.functional as F
from torch import nn


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx, features, ticket):
        return features.flip(0)

    @staticmethod
    def backward(ctx, grad):
        return grad.flip(0), torch.empty(1)


class StagedRanker(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.Linear(6, 8), nn.Linear(8, 1)

    def forward(self, x):
        ticket = torch.zeros(1, requires_grad=True)
        return self.head(Exchange.apply(self.encoder(x).relu(), ticket))


torch.manual_seed(0)
torch.use_deterministic_algorithms(True)
model = StagedRanker()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
staging = torch.empty(32, 6)
for step in range(4):
    filled = 4 * (step + 1)
    staging[filled - 4 : filled] = torch.randn(4, 6)
    loss = F.mse_loss(model(staging[:filled]), torch.ones(filled, 1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.4f}")
assert torch.isfinite(loss) and all(p.isfinite().all() for p in model.parameters())
