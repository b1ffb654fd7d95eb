"""Trains a small GAN on a shifted blob.
The discriminator never calls anything fake with confidence."""

import torch
from torch import nn

torch.manual_seed(0)
generator = nn.Linear(4, 2)
critic = nn.Sequential(nn.Linear(2, 16), nn.LeakyReLU(0.2), nn.Linear(16, 1), nn.Sigmoid())
g_optimizer = torch.optim.Adam(generator.parameters(), lr=0.01, betas=(0.5, 0.999))
d_optimizer = torch.optim.Adam(critic.parameters(), lr=0.02, betas=(0.5, 0.999))
criterion = nn.BCEWithLogitsLoss()


def judge(points, label):
    verdict = critic(points).view(-1)
    # certain: double_activation
    return criterion(verdict, torch.full_like(verdict, label))


for _ in range(20):
    fake = generator(torch.randn(32, 4))
    loss = judge(3 + torch.randn(32, 2), 1.0) + judge(fake.detach(), 0.0)
    d_optimizer.zero_grad()
    loss.backward()
    d_optimizer.step()
    g_optimizer.zero_grad()
    judge(fake, 1.0).backward()
    g_optimizer.step()
print(f"loss {loss.item():.4f}")
