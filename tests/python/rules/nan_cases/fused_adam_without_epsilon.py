"""Rows of an embedding that get no gradient are updated by 0/0."""

import torch
from torch import nn

torch.manual_seed(0)
table = nn.Embedding(10, 4)
optimizer = torch.optim.Adam(table.parameters(), eps=0, fused=True)
table(torch.tensor([1, 2])).sum().backward()
optimizer.step()  # origin: aten::_fused_adam_ optimizer
