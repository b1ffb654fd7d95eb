"""Aligns two encoders with a contrastive loss and a learned temperature.
The logged temperature is a flat line."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.text = nn.Linear(10, 8), nn.Linear(10, 8)
        self.logit_scale = nn.Parameter(torch.tensor(1.0))

    def forward(self, image, text):
        a, b = F.normalize(self.image(image)), F.normalize(self.text(text))
        # hint: no_gradient of logit_scale
        scale = min(self.logit_scale.exp().item(), 100.0)
        return scale * a @ b.T


model = Pair()
optimizer = torch.optim.Adam(model.parameters(), lr=0.03, fused=True)
for _ in range(25):
    image = torch.randn(24, 10)
    logits = model(image, image.flip(1) + 0.1 * torch.randn(24, 10))
    loss = F.cross_entropy(logits, torch.arange(24)) + F.cross_entropy(logits.T, torch.arange(24))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(f"loss {loss.item():.4f} scale {model.logit_scale.item():.4f}")
