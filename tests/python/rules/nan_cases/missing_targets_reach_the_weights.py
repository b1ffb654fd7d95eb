"""Missing targets are left out of the loss too late, so backward computes 0 * NaN."""

import torch

model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
missing = torch.tensor([[False], [True], [False]])
target = torch.ones(3, 1).masked_fill(missing, torch.nan)  # origin: aten::masked_fill deliberate
((model(torch.ones(3, 2)) - target) ** 2).nanmean().backward()
optimizer.step()
