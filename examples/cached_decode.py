"""Scores a text in one pass, or token by token with a cache. The cache has a bug."""

import sys

import torch
from torch import nn

torch.manual_seed(0)
words, positions, project = nn.Embedding(30, 16), nn.Embedding(8, 16), nn.Linear(16, 48)
tokens = torch.tensor([[3, 14, 15, 9, 26]])
cache: list[torch.Tensor] = []


def attend(new: torch.Tensor, start: int) -> torch.Tensor:
    x = words(new) + positions(torch.arange(start, start + new.shape[1]))
    query, pairs = project(x).split([16, 32], dim=-1)
    cache.append(pairs)
    keys, values = torch.cat(cache, dim=1).chunk(2, dim=-1)
    mask = torch.ones(new.shape[1], keys.shape[1], dtype=torch.bool).tril()
    return nn.functional.scaled_dot_product_attention(query[None], keys[None], values[None], mask)


with torch.no_grad():
    size = 1 if sys.argv[1] == "cached" else 5
    scores = [attend(part, size * n) for n, part in enumerate(tokens.split(size, dim=1))]
    print("score", torch.cat(scores, dim=2).square().mean().item())
