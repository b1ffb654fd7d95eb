"""Recalibrates a fixed classifier whose only output is probabilities.
They are turned back into logits in place before a learned temperature is applied."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
truth = torch.randn(6, 4)
deployed = nn.Sequential(nn.Linear(6, 4, bias=False), nn.Softmax(1)).requires_grad_(False)
deployed[0].weight.copy_(2.5 * truth.T)
temperature = nn.Parameter(torch.ones(()))
optimizer = torch.optim.Adam([temperature], lr=0.1)
for _ in range(20):
    x = torch.randn(128, 6)
    labels = torch.multinomial((x @ truth).softmax(1), 1)[:, 0]
    scores = deployed(x)
    scores.clamp_(min=1e-12).log_()
    before = F.cross_entropy(scores, labels)
    loss = F.cross_entropy(scores / temperature, labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"before {before.item():.4f} after {loss.item():.4f}")
