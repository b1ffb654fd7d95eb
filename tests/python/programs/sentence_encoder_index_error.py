"""Encodes sentences of growing length with a sum of several lookup tables.
The third sentence stops the program with "index out of range in self"."""

import torch
from torch import nn


class InputEmbeddings(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleDict(
            {
                "word": nn.Embedding(100, 16),
                "position": nn.Embedding(12, 16),
                "segment": nn.Embedding(2, 16),
            }
        )

    def forward(self, words):
        ids = {
            "word": words,
            "position": torch.arange(len(words)),
            "segment": torch.zeros_like(words),
        }
        total = 0
        for name, table in self.tables.items():
            vectors = table(ids[name])  # raises
            total = total + vectors
        return total


torch.manual_seed(0)
encoder = nn.Sequential(InputEmbeddings(), nn.LayerNorm(16), nn.Linear(16, 4))
for length in [6, 11, 14]:
    sentence = torch.randint(0, 100, (length,))
    print(length, encoder(sentence).mean().item())
