"""Learns a bandit policy with REINFORCE.
The reward stays at chance."""

import torch
from torch import nn

torch.manual_seed(0)
policy = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 4))
optimizer = torch.optim.SGD(policy.parameters(), lr=0.5)
for _ in range(30):
    state = torch.randn(64, 4)
    log_probs = policy(state).log_softmax(1)
    action = torch.multinomial(log_probs.exp(), 1)
    reward = (action[:, 0] == state.argmax(1)).float()
    advantage = (reward - reward.mean()) / (reward.std() + 1e-6)
    chosen = log_probs.gather(1, action)
    # hint: broadcast
    loss = -(chosen * advantage).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"reward {reward.mean():.4f}")
