"""Trains an actor and a critic on a contextual bandit.
The critic's error swings and does not settle."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
actor, critic = nn.Linear(4, 3), nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
actor_optimizer = torch.optim.Adam(actor.parameters(), lr=0.03)
critic_optimizer = torch.optim.Adam(critic.parameters(), lr=0.03, fused=True)
for _ in range(30):
    state = torch.randn(64, 4)
    policy = torch.distributions.Categorical(logits=actor(state))
    action = policy.sample()
    reward = (action == state[:, :3].argmax(1)).float() + state[:, 3]
    value = critic(state).squeeze(1)
    actor_optimizer.zero_grad()
    (-policy.log_prob(action) * (reward - value.detach())).mean().backward()
    actor_optimizer.step()
    loss = F.mse_loss(value, reward)
    actor_optimizer.zero_grad()
    loss.backward()
    # certain: stale_gradient of weight
    critic_optimizer.step()
print(f"critic loss {loss.item():.4f}")
