"""Fine-tunes checkpointed blocks over a frozen embedding, and logs their norms.
The input is marked as needing a gradient, and a spare head is never called."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)
model = nn.ModuleDict(
    {
        "embed": nn.Embedding(12, 16).requires_grad_(False),
        "blocks": nn.ModuleList(nn.Sequential(nn.Linear(16, 16), nn.GELU()) for _ in range(2)),
        "head": nn.Linear(16, 12),
        "spare": nn.Linear(16, 2),
    }
)
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.02)
for _ in range(20):
    tokens = torch.randint(12, (32,))
    hidden = model["embed"](tokens).requires_grad_()
    for block in model["blocks"]:
        hidden = hidden + checkpoint(block, hidden, use_reentrant=True)
    loss = F.cross_entropy(model["head"](hidden), (tokens + 5) % 12)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    norms = torch.tensor([p.detach().norm() for p in model.parameters()]).numpy()
print(f"loss {loss.item():.4f} largest norm {norms.max():.2f}")
