"""Trains a compiled model. With an argument, it takes the log of a negative number."""

import sys

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x, shift):
        x = self.first(x).tanh()  # in the first kernel
        x = self.second(x).sigmoid()  # in the second kernel
        x = torch.log(x + shift)  # the fault
        x = self.third(x).masked_fill(x > 9, -torch.inf)
        return x.softmax(1).square().sum()


torch.manual_seed(0)
loss = torch.compile(Model(), fullgraph=True)(torch.ones(4, 8), torch.tensor(-len(sys.argv[1:])))
loss.backward()
print(loss.item().hex())
