"""A branch that is not taken still gets a gradient, of 0/0."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scores = model(torch.randn(8, 4))
scores = scores * (scores > 0)
logs = scores.log()  # origin: aten::div backward
torch.where(scores > 0, logs, 0).sum().backward()
optimizer.step()
