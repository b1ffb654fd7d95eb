"""Trains an autoencoder on shards of images from several sources.
At one shard the loss jumps, and it recovers slowly."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def load(shard):
    # hint: spike
    return shard.float().flatten(1)


shards = [torch.rand(16, 1, 4, 4).half() for _ in range(30)]
shards[21] = torch.randint(256, (16, 1, 4, 4), dtype=torch.uint8)
model = nn.Sequential(nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 16))
optimizer = torch.optim.RMSprop(model.parameters(), lr=0.003)
for shard in shards:
    images = load(shard)
    loss = F.mse_loss(model(images), images)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.4f}")
