"""Classifies with a mixture of softmaxes, plus an auxiliary head that ends in LogSoftmax.
Both give log-probabilities to cross_entropy, which leaves them as they are."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
heads, gate = nn.Linear(6, 8), nn.Linear(6, 2)
auxiliary = nn.Sequential(nn.Linear(6, 4), nn.LogSoftmax(1))
optimizer = torch.optim.Adam(nn.ModuleList([heads, gate, auxiliary]).parameters(), lr=0.05)
for _ in range(20):
    x = torch.randn(48, 6)
    labels = x[:, :4].argmax(1)
    mixture = (gate(x).softmax(1).unsqueeze(2) * heads(x).view(48, 2, 4).softmax(2)).sum(1)
    loss = F.cross_entropy(mixture.log(), labels) + 0.3 * F.cross_entropy(auxiliary(x), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.4f}")
