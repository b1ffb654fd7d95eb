"""Distils a teacher on mixed-up inputs with soft targets.
The student's loss stays well above the teacher's entropy."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def soften(logits, temperature=2.0):
    return torch.softmax(logits / temperature, dim=-1)


teacher = 4 * torch.randn(6, 5)
student = nn.Sequential(nn.Linear(6, 16), nn.GELU(), nn.Linear(16, 5))
optimizer = torch.optim.NAdam(student.parameters(), lr=0.05)
for _ in range(25):
    x = torch.randn(64, 6)
    mixed = torch.lerp(x, x[torch.randperm(64)], 0.3)
    wanted = soften(mixed @ teacher)
    guess = soften(student(mixed))
    # certain: double_activation
    loss = F.cross_entropy(guess, wanted, label_smoothing=0.02)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.4f}")
