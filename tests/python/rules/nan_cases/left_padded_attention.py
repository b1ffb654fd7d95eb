"""Trains a one-layer language model on batches of token ids.
The loss turns to nan at the first batch that holds a shorter, padded prompt."""

import torch
import torch.nn.functional as F
from torch import nn


class CausalSelfAttention(nn.Module):
    def __init__(self, width, max_len):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.register_buffer("causal_bias", torch.full((max_len, max_len), float("-inf")).triu(1))

    def forward(self, x, is_pad):
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        scores = q @ k.transpose(1, 2) / 4 + self.causal_bias
        scores = scores.masked_fill(is_pad[:, None, :], float("-inf"))
        weights = scores.softmax(dim=-1)  # origin: aten::_softmax forward
        return x + weights @ v


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(30, 16)
        self.attention = CausalSelfAttention(16, 7)
        self.head = nn.Linear(16, 30)

    def forward(self, tokens):
        return self.head(self.attention(self.embed(tokens), tokens == 0))


torch.manual_seed(0)
model = LanguageModel()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
for step, padding in enumerate([0, 0, 3, 0]):
    tokens = torch.randint(1, 30, (4, 8))
    tokens[1, :padding] = 0
    logits = model(tokens[:, :-1])
    loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), ignore_index=0)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.4f}")
