"""A small classifier and its loop, which the tests of many rules vary."""

import torch
from torch import nn
from torch.nn import functional


def mlp(*middle, last=()):
    return nn.Sequential(nn.Linear(6, 32), *(middle or [nn.ReLU()]), nn.Linear(32, 4), *last)


def batch(rows=32):
    """It is computed, since `value_scale` takes a tensor that was just drawn for a dummy input."""
    return torch.randn(rows, 6) * 1.0


def labels_of(x):
    return x[:, :4].argmax(1)


def cross_entropy(model, x):
    return functional.cross_entropy(model(x), labels_of(x))


def train(model, loss=cross_entropy, steps=14, rate=0.01, optimizer=None, after=lambda step: None):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), rate)
    for step in range(steps):
        optimizer.zero_grad()
        loss(model, batch()).backward()
        optimizer.step()
        after(step)
    return model


def train_in_parts(model, loss=cross_entropy, steps=4, rate=0.01):
    """With a loss scaler, and more passes in each step than any rule samples."""
    optimizer = torch.optim.Adam(model.parameters(), rate)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for _ in range(steps):
        optimizer.zero_grad()
        for _ in range(12):
            scaler.scale(loss(model, batch()) / 12).backward()
        scaler.step(optimizer)
        scaler.update()


def train_in_closures(model, loss=cross_entropy, after=lambda step: None):
    """As Lightning does."""
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    def closure():
        optimizer.zero_grad()
        loss(model, batch()).backward()

    for step in range(14):
        optimizer.step(closure)
        after(step)
    return model


@torch.no_grad()
def score(model, x=None):
    return model(batch() if x is None else x).mean().item()


class Custom(nn.Module):
    """Its forward pass is a function of itself and its input."""

    def __init__(self, run, **layers):
        super().__init__()
        self.run = run
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.run(self, x)
