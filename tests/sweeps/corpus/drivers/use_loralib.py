"""Fine-tuning: loralib's adapters on a small language model, merged and saved after each epoch."""

import loralib as lora
import torch
from torch import nn

PACKAGES = ["loralib"]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = lora.Embedding(50, 16, r=2)
        self.qkv = lora.MergedLinear(16, 48, r=2, enable_lora=[True, False, True])
        self.norm = nn.LayerNorm(16)
        self.head = lora.Linear(16, 50, r=2, lora_dropout=0.1)

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        query, key, value = self.qkv(hidden).chunk(3, dim=-1)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.head(self.norm(hidden + attended))


def run():
    tokens = torch.randint(50, (12, 4, 9))
    model = Model()
    lora.mark_only_lora_as_trainable(model, bias="lora_only")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    results = []
    for _ in range(2):
        model.train()
        for batch in tokens:
            loss = nn.functional.cross_entropy(model(batch[:, :-1]).transpose(1, 2), batch[:, 1:])
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            results.append(loss.item())
        model.eval()
        with torch.no_grad():
            results.append(model(tokens[0]).argmax(-1))
        torch.save(lora.lora_state_dict(model, bias="lora_only"), "adapters.pt")
    model.load_state_dict(torch.load("adapters.pt"), strict=False)
    return results, model.state_dict()
