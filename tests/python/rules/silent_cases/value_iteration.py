"""Fits action values to one-step targets.
All the values drift to the same number."""

import copy

import torch
from torch import nn

torch.manual_seed(0)
online = nn.Sequential(nn.Linear(4, 24), nn.ReLU(), nn.Linear(24, 2))
frozen = copy.deepcopy(online).requires_grad_(False)
optimizer = torch.optim.RMSprop(online.parameters(), lr=0.005, foreach=True)
criterion = nn.SmoothL1Loss()
for step in range(30):
    state, action = torch.randn(32, 4), torch.randint(2, (32, 1))
    reward = state.gather(1, action).flatten()
    target = reward + 0.5 * frozen(0.5 * state).amax(1)
    value = online(state).gather(1, action)
    # certain: broadcast
    loss = criterion(value, target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 5 == 4:
        frozen.load_state_dict(online.state_dict())
print(f"loss {loss.item():.4f}")
