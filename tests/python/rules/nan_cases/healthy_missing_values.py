"""Missing targets are NaN, and are left out or cleaned up before they count."""

import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
table = np.random.default_rng(0).normal(size=(16, 5)).astype(np.float32)
table[::3, 4] = table[1::5, 0] = np.nan
data = torch.from_numpy(table)
model = nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(3):
    predicted, target = model(data[:, :4].nan_to_num()).squeeze(1), data[:, 4]
    known = ~target.isnan()
    loss = nn.functional.mse_loss(predicted[known], target[known])
    loss.backward()
    optimizer.step()
    print(
        loss.item(),
        (predicted - target).abs().nanmean().item(),
        data[:, 1].tolist(),
        target[1].item(),
    )
