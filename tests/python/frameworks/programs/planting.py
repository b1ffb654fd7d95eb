"""What the programs in this folder share. Each takes `plain`, `lean`, `long`, `nan` or `shape`."""

import sys

import torch

VARIANT = sys.argv[-1]
LEAN = VARIANT != "plain"  # with checkpointing and mixed precision
LONG = VARIANT == "long"  # enough steps for the rules about training
FAULTY_STEP = 2


class Planted(torch.nn.GELU):
    """An activation that goes wrong in one step, by the framework's own count."""

    step = None  # a function that gives that count, or None outside training

    def forward(self, x):
        step = self.step()
        if step is not None:
            torch.linspace(step, step, 1)  # lets the tests compare the two counts
        if step == FAULTY_STEP and VARIANT == "nan":
            x = (x - 1000).sqrt()  # the NaN
        if step == FAULTY_STEP and VARIANT == "shape":
            x = x @ x  # the shape error
        return super().forward(x)
