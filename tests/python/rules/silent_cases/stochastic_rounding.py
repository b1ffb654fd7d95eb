"""Trains in pure bfloat16 and rounds each update stochastically.
Most elements stay put in any one step, yet on average no update is lost."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def round_at_random(exact):
    bits = exact.view(torch.int32) + torch.randint(1 << 16, exact.shape, dtype=torch.int32)
    return (bits & -65536).view(torch.float32)


model = nn.Sequential(nn.RMSNorm(32), nn.Linear(32, 32, bias=False)).bfloat16()
for _ in range(40):
    x = torch.randn(64, 32)
    loss = F.mse_loss(model(x.bfloat16()).float(), x)
    model.zero_grad()
    loss.backward()
    with torch.no_grad():
        for p in model.parameters():
            p.copy_(round_at_random(p.float() - 1e-3 * p.grad.float().sign()))
print(f"loss {loss.item():.4f}")
