"""Resumes with the parameters in another order than when the optimizer's state was saved."""

import copy
import sys

import torch
from torch import nn

torch.manual_seed(0)
model = nn.ModuleDict({"encoder": nn.Linear(8, 16), "decoder": nn.Linear(16, 3)})


def train(optimizer):
    for _ in range(2):
        loss = model.decoder(model.encoder(torch.randn(4, 8)).relu()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()  # raises
        print(loss.item())


optimizer = torch.optim.AdamW(model.parameters(), foreach=sys.argv[1] == "foreach")
train(optimizer)
saved = copy.deepcopy(optimizer.state_dict())
optimizer = torch.optim.AdamW(p for _, p in sorted(model.named_parameters()))
optimizer.load_state_dict(saved)
train(optimizer)
