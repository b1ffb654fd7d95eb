"""Trains a gated multi-label tagger on a teacher's soft labels with a focal weight.
Sigmoids gate the logits, make the target and make the weight."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
value, gate = nn.Linear(8, 5), nn.Linear(8, 5)
teacher = torch.randn(8, 5)
optimizer = torch.optim.AdamW([*value.parameters(), *gate.parameters()], lr=0.05)
for _ in range(20):
    x = torch.randn(48, 8)
    logits = torch.sigmoid(gate(x)).clone()
    logits *= value(x)
    target = torch.sigmoid(x @ teacher)
    weight = (logits.detach().sigmoid() - target).abs()
    loss = F.binary_cross_entropy_with_logits(logits, target, weight=weight)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.4f}")
