"""Trains a small GAN with both losses from one forward pass. The second backward() raises."""

import torch
from torch import nn

generator = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 6))
critic = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 1))
critic_optimizer = torch.optim.Adam(critic.parameters(), lr=1e-3)
real_score = critic(torch.randn(8, 6) + 2)
fake_score = critic(generator(torch.randn(8, 4)))  # saves
for _ in range(3000):  # enough ops that a small `keep` drops the line above
    torch.ones(1)
critic_loss = (nn.functional.softplus(-real_score) + nn.functional.softplus(fake_score)).mean()
generator_loss = nn.functional.softplus(-fake_score).mean()
critic_loss.backward(retain_graph=True)
critic_optimizer.step()  # writes
generator_loss.backward()  # raises
