"""Trains checkpointed blocks with a hand-written backward. An outlier row ruins the weights."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class LeanMish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * nn.functional.softplus(x).tanh()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        e = x.exp()
        n = e * (e + 2)  # origin: aten::mul backward
        gate = n / (n + 2)
        return grad * (gate + x * (1 - gate * gate) * x.sigmoid())


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(12, 12)

    def forward(self, x):
        return x + LeanMish.apply(self.linear(x))


torch.manual_seed(0)
blocks = nn.ModuleList(Block() for _ in range(3))
optimizer = torch.optim.Adam(blocks.parameters(), lr=1e-3)
for step in range(5):
    x = torch.randn(8, 12)
    if step == 2:
        x[3] *= 35
    for block in blocks:
        x = checkpoint(block, x, use_reentrant=False)
    loss = x.abs().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(step, loss.item())
