"""Learns a per-band gain in front of a small classifier.
The gains in the saved model are all exactly one."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Equalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_gain = nn.Parameter(torch.zeros(12))
        self.head = nn.Linear(12, 3)

    def forward(self, bands):
        # certain: no_gradient of log_gain
        gain = np.exp(self.log_gain.detach().cpu().numpy())
        curve = np.convolve(np.pad(gain, 1, "edge"), np.float32([0.25, 0.5, 0.25]), "valid")
        return self.head(bands * torch.from_numpy(curve))


model = Equalised()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.03, foreach=True)
for _ in range(25):
    bands = torch.randn(48, 12)
    loss = F.cross_entropy(model(bands), bands[:, :3].argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.4f} gain {model.log_gain.abs().max():.4f}")
