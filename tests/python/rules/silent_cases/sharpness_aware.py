"""Trains with sharpness-aware minimisation: climb, measure, come back, step.
Each step writes the weights three times and runs two backward passes."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3))
weights = list(model.parameters())
optimizer = torch.optim.SGD(weights, lr=0.2, momentum=0.9, nesterov=True, foreach=True)
for _ in range(20):
    x = torch.randn(64, 6)
    labels = x[:, :3].argmax(1)
    F.cross_entropy(model(x), labels).backward()
    with torch.no_grad():
        norm = torch.stack([p.grad.norm() for p in weights]).norm()
        climb = [0.05 * p.grad / norm for p in weights]
        torch._foreach_add_(weights, climb)
    optimizer.zero_grad(set_to_none=False)
    loss = F.cross_entropy(model(x), labels)
    loss.backward()
    with torch.no_grad():
        torch._foreach_sub_(weights, climb)
    optimizer.step()
    for p in weights:
        p.grad.data.mul_(0)
print(f"loss {loss.item():.4f}")
