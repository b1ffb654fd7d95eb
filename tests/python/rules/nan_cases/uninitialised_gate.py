"""A parameter is allocated but never initialised."""

import torch
from torch import nn

torch.manual_seed(0)
torch.use_deterministic_algorithms(True)  # makes the stale memory NaN every time
gate = nn.Parameter(torch.empty(4))  # origin: aten::empty uninitialised
model = nn.Linear(4, 4)
(model(torch.randn(2, 4)) * gate).sum().backward()
