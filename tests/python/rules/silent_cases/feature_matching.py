"""Matches a teacher's hidden features, which a forward hook collects.
Memory grows for as long as it trains."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
teacher = nn.Sequential(nn.Linear(8, 96), nn.Tanh(), nn.Linear(96, 3)).requires_grad_(False)
student = nn.Linear(8, 96)
captured = []
teacher[1].register_forward_hook(lambda module, inputs, output: captured.append(output))
optimizer = torch.optim.AdamW(student.parameters(), lr=0.02, fused=True)
for _ in range(30):
    x = torch.randn(256, 8)
    # hint: leak
    teacher(x)
    loss = F.mse_loss(student(x), captured[-1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.4f}")
