"""Decodes greedily by running the whole prefix each time (a), or with a key/value cache (b)."""

import sys

import torch
from torch import nn


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(30, 16), nn.Embedding(16, 16)
        self.qkv, self.mix, self.head = nn.Linear(16, 48), nn.Linear(16, 16), nn.Linear(16, 30)

    def forward(self, tokens, past=None):
        start = 0 if past is None else past[0].shape[2]
        x = self.words(tokens) + self.places(torch.arange(start, start + tokens.shape[1]))
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        if past is not None:
            k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return self.head(x[:, -1]), (k, v)


torch.manual_seed(0)
model, text, past = Decoder().eval(), torch.tensor([[3, 14, 15, 9]]), None
with torch.no_grad():
    for _ in range(5):
        if sys.argv[1] == "a":
            logits, _ = model(text)
        else:
            logits, past = model(text if past is None else text[:, -1:], past)
        text = torch.cat([text, logits.argmax(-1, keepdim=True)], 1)
        print(round(logits.max().item(), 4))
print(text.tolist())
