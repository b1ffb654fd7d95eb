"""Trains a half-precision reward model on preference pairs.
The first loss and its gradients are finite; the second loss is nan."""

import torch
import torch.nn.functional as F
from torch import nn


class RewardModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(60, 16)
        self.mix = nn.Linear(16, 16)
        self.score = nn.Linear(16, 1)

    def forward(self, tokens):
        return self.score(torch.tanh(self.mix(self.embed(tokens).mean(dim=1))))


torch.manual_seed(0)
model = RewardModel().half()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
for step in range(3):
    chosen, rejected = torch.randint(0, 60, (2, 4, 6))
    loss = -F.logsigmoid(model(chosen) - model(rejected)).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # origin: aten::addcdiv_ optimizer
    print(f"step {step} loss {loss.item():.4f}")
