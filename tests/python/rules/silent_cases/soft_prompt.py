"""Tunes a soft prompt and a head around a frozen encoder.
It does no better than tuning the head alone."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Prompted(nn.Module):
    def __init__(self):
        super().__init__()
        self.prompt = nn.Parameter(torch.full((1, 2, 8), 0.1))
        self.encoder = nn.GRU(8, 16, batch_first=True).requires_grad_(False)
        self.head = nn.Linear(16, 2)

    def forward(self, x):
        x = torch.cat([x, self.prompt.expand(len(x), -1, -1)], 1)
        with torch.no_grad():
            # hint: no_gradient of prompt
            states, _ = self.encoder(x)
        return self.head(states.mean(1))


model = Prompted()
optimizer = torch.optim.RMSprop([p for p in model.parameters() if p.requires_grad], lr=0.02)
for _ in range(20):
    x = torch.randn(32, 3, 8)
    loss = F.cross_entropy(model(x), (x[:, :, 0].sum(1) > 0).long())
    optimizer.zero_grad(set_to_none=False)
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.4f} prompt {model.prompt.std():.4f}")
