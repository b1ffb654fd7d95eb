"""Trains for eight steps and saves after four (a), or resumes from that file (b). Run a first."""

import sys

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
batches = torch.randn(8, 16, 8)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(1, (n + 1) / 6))
first = 0
if sys.argv[1] == "b":
    saved = torch.load("resume_without_scheduler.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    first = saved["next"]
for step in range(first, 8):
    loss = nn.functional.mse_loss(model(batches[step]), batches[step].sum(1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
    print(step, loss.item())
    if step == 3:
        state = {
            "model": model.state_dict(),
            "optimizer": optimizer.state_dict(),
            "scheduler": scheduler.state_dict(),
        }
        torch.save(dict(state, next=4), "resume_without_scheduler.pt")
