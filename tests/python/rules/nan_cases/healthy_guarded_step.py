"""The program notices a bad loss and skips the batch itself."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for size in 4, 0, 4:
    loss = model(torch.randn(size, 4)).square().mean()
    if not loss.isfinite():
        continue
    loss.backward()
    optimizer.step()
    print(loss.item())
