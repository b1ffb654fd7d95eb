"""One batch has nothing but padding."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 3)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for labels in [0, 1], [2, -100], [-100, -100]:
    logits, target = model(torch.randn(2, 4)), torch.tensor(labels)
    loss = nn.functional.cross_entropy(logits, target)  # origin: aten::nll_loss_forward forward
    loss.backward()
    optimizer.step()
