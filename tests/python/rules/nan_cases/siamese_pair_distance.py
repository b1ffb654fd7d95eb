"""Trains a siamese encoder with a contrastive loss on randomly drawn pairs.
One step reports an ordinary loss, and every step after it reports nan."""

import torch
import torch.nn.functional as F
from torch import nn


class ContrastiveLoss(nn.Module):
    def forward(self, left, right, same):
        squared = (left - right).square().sum(dim=1)
        distance = torch.sqrt(squared)  # origin: aten::div backward
        push = F.relu(1.0 - distance).square()
        return (same * squared + (1 - same) * push).mean()


torch.manual_seed(1)
encoder = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 4))
criterion = ContrastiveLoss()
optimizer = torch.optim.Adam(encoder.parameters(), lr=1e-2)
items, classes = torch.randn(24, 10), torch.randint(0, 3, (24,))

for step in range(8):
    first, second = torch.randint(0, 24, (2, 8))
    same = (classes[first] == classes[second]).float()
    loss = criterion(encoder(items[first]), encoder(items[second]), same)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.4f}")
