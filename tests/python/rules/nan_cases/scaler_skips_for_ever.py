"""The gradient of a norm at zero is NaN at any loss scale."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scaler = torch.amp.GradScaler("cpu")
for _ in range(20):
    output = model(torch.randn(2, 4))
    spread = (output - output.detach()).square().sum().sqrt()  # origin: aten::div backward
    optimizer.zero_grad()
    scaler.scale(spread).backward()
    scaler.step(optimizer)
    scaler.update()
