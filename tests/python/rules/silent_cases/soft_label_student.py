"""Distils a teacher at a high temperature under float16 autocast.
The student learns far more slowly than in float32."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
teacher, student = nn.Linear(8, 200).requires_grad_(False), nn.Linear(8, 200)
optimizer = torch.optim.Adam(student.parameters(), lr=0.02, eps=1e-15, foreach=True)
T = 10.0
for _ in range(20):
    x = torch.randn(128, 8)
    with torch.autocast("cpu", dtype=torch.float16):
        logits = student(x)
    # certain: update_lost of weight
    guess = F.log_softmax(logits.float() / T, 1)
    loss = F.kl_div(guess, F.softmax(teacher(x) / T, 1), reduction="none").mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.3e} gradient {student.weight.grad.norm():.2e}")
