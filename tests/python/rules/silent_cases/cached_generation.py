"""Trains one attention layer and then samples from it with a key and value cache.
The cache grows with each token and is dropped at the end."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
embed, qkv, head = nn.Embedding(12, 32), nn.Linear(32, 96), nn.Linear(32, 12)
optimizer = torch.optim.Adam(nn.ModuleList([embed, qkv, head]).parameters(), lr=0.02)
for _ in range(15):
    tokens = (torch.randint(12, (8, 1)) + torch.arange(6)) % 12
    x = embed(tokens)
    x = x + F.scaled_dot_product_attention(*qkv(x).chunk(3, -1), is_causal=True)
    loss = F.cross_entropy(head(x).flatten(0, 1), (tokens.flatten() + 1) % 12)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@torch.no_grad()
def generate(token, count):
    keys = values = torch.empty(len(token), 0, 32)
    for _ in range(count):
        x = embed(token)
        q, k, v = qkv(x).chunk(3, -1)
        keys, values = torch.cat([keys, k], 1), torch.cat([values, v], 1)
        token = head(x + F.scaled_dot_product_attention(q, keys, values)).argmax(-1)
    return token


print(f"loss {loss.item():.4f} last {generate(torch.arange(12).view(-1, 1), 30)[0].item()}")
