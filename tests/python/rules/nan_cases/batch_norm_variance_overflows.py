"""One huge batch ruins the running variance, though every loss is finite."""

import torch
from torch import nn

torch.manual_seed(0)
norm = nn.BatchNorm1d(3).half()
for gain in 1, 2000, 1:
    batch = (torch.randn(16, 3) * gain).half()
    loss = norm(batch).float().square().mean()  # origin: aten::native_batch_norm forward
    loss.backward()
    assert loss.isfinite()
