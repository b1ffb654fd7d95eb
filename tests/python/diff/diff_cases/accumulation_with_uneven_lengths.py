"""Trains a tagger on whole batches (a), or on two accumulated halves of each (b)."""

import sys

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(20, 12), nn.Linear(12, 12), nn.GELU(), nn.Linear(12, 5))
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
parts = 1 if sys.argv[1] == "a" else 2
for _step in range(3):
    tokens, tags = torch.randint(20, (4, 10)), torch.randint(5, (4, 10))
    tags[2:, 3:] = -100  # the last two sentences are short
    optimizer.zero_grad()
    for some_tokens, some_tags in zip(tokens.chunk(parts), tags.chunk(parts), strict=False):
        logits = model(some_tokens)
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), some_tags.flatten())
        (loss / parts).backward()
    optimizer.step()
print(round(model[3].weight.norm().item(), 4))
