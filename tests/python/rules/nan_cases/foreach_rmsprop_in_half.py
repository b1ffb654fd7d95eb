"""In float16 the squared gradients and epsilon round to zero."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)).half()
optimizer = torch.optim.RMSprop(model.parameters(), foreach=True)
(model(torch.randn(8, 4).half()).mean() * 1e-4).backward()
optimizer.step()  # origin: aten::_foreach_addcdiv_ optimizer
