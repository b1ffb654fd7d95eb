"""Factorises a rating matrix with float16 tables and a hand-written update.
The tables at the end are almost those at the start."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.ModuleDict({"users": nn.Embedding(32, 8), "films": nn.Embedding(32, 8)}).half()
ratings = torch.randn(32, 2) @ torch.randn(2, 32)
tables = list(model.parameters())
first = tables[0].detach().clone()
for _ in range(30):
    user, item = torch.randint(32, (2, 512))
    guess = (model["users"](user) * model["films"](item)).sum(1)
    loss = F.mse_loss(guess.float(), ratings[user, item])
    model.zero_grad()
    loss.backward()
    with torch.no_grad():
        # hint: update_lost of users.weight
        torch._foreach_add_(tables, [t.grad for t in tables], alpha=-2e-4)
print(f"loss {loss.item():.4f} moved {(tables[0].detach() - first).float().abs().mean():.2e}")
