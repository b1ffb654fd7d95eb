"""An entropy bonus that turns NaN once a probability underflows to zero:

SIMPLE_TRACE=nan python examples/log_of_zero.py
"""

import torch
from torch import nn

torch.manual_seed(0)
policy = nn.Linear(8, 4)
optimizer = torch.optim.SGD(policy.parameters(), lr=0.01)
for gain in 1, 10, 1000:
    probabilities = policy(gain * torch.randn(16, 8)).softmax(dim=-1)
    surprise = -probabilities.log()
    loss = -(probabilities * surprise).sum()
    optimizer.zero_grad()
    torch.autograd.backward(loss)
    optimizer.step()
