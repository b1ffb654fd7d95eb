"""Trains a small classifier with an entropy penalty on unscaled sensor readings.
The loss prints as nan once a batch of large readings comes along."""

import torch
import torch.nn.functional as F
from torch import nn


class EntropyPenalty(nn.Module):
    def forward(self, logits):
        probs = logits.softmax(dim=-1)
        log_probs = torch.log(probs)  # origin: aten::log forward
        weighted = probs * log_probs
        return -weighted.sum(dim=-1).mean()


torch.manual_seed(0)
classifier = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
penalty = EntropyPenalty()
optimizer = torch.optim.SGD(classifier.parameters(), lr=0.01)

for step, gain in enumerate([1.0, 2.0, 1.5, 900.0, 1.0]):
    readings = torch.randn(12, 8) * gain
    labels = torch.randint(0, 4, (12,))
    logits = classifier(readings)
    loss = F.cross_entropy(logits, labels) + 0.1 * penalty(logits)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.4f}")
