"""Trains a Wasserstein GAN with twelve critic steps to each generator step.
The critic's loss is negative and near zero, and the generator's has another scale."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
generator = nn.Linear(3, 2)
critic = nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 1, bias=False))
g_optimizer = torch.optim.RMSprop(generator.parameters(), lr=0.005)
d_optimizer = torch.optim.RMSprop(critic.parameters(), lr=0.001)
for step in range(48):
    with torch.no_grad():
        for p in critic.parameters():
            p.clamp_(-0.05, 0.05)
    real, fake = 2 + torch.randn(64, 2), generator(torch.randn(64, 3))
    gap = critic(fake.detach()).mean() - critic(real).mean()
    d_optimizer.zero_grad()
    gap.backward()
    d_optimizer.step()
    if step % 12 == 11:
        loss = -critic(fake).mean() + F.l1_loss(fake.mean(0), real.mean(0))
        g_optimizer.zero_grad()
        loss.backward()
        g_optimizer.step()
print(f"critic {gap.item():.4f} generator {loss.item():.4f}")
