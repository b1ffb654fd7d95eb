"""Trains a causal language model on right-padded batches, clipping by the largest gradient entry.
The loss stays finite and the best value seen is printed."""

import torch
import torch.nn.functional as F
from torch import nn


class CausalDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(30, 16)
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
        self.head = nn.Linear(16, 30)

    def forward(self, tokens):
        x = self.embed(tokens)
        causal = torch.full((tokens.size(1), tokens.size(1)), float("-inf")).triu(1)
        padding = torch.log((tokens != 0).float())
        attended, _ = self.attention(x, x, x, attn_mask=causal, key_padding_mask=padding)
        return self.head(x + attended)


torch.manual_seed(0)
model = CausalDecoder()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
best = torch.tensor(float("inf"))
for _ in range(4):
    tokens = torch.randint(1, 30, (4, 8))
    tokens[0, 5:] = 0
    loss = F.cross_entropy(
        model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten(), ignore_index=0
    )
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0, norm_type=float("inf"))
    optimizer.step()
    if loss < best:
        best = loss.detach()
print("best loss", best.item())
assert torch.isfinite(loss) and all(p.isfinite().all() for p in model.parameters())
