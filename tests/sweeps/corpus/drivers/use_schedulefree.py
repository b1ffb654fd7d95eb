"""Optimizers: the schedule-free optimizers and wrapper, switched to evaluation after each epoch."""

import schedulefree
import torch
from torch import nn

PACKAGES = ["schedulefree"]


def run():
    inputs = torch.randn(11, 16, 8)
    labels = inputs[..., :3].argmax(-1)
    results = []
    for make in [
        lambda weights: schedulefree.AdamWScheduleFree(weights, lr=0.01, warmup_steps=5),
        lambda weights: schedulefree.SGDScheduleFree(weights, lr=0.5, weight_decay=1e-4),
        lambda weights: schedulefree.RAdamScheduleFree(weights, lr=0.01),
        lambda weights: schedulefree.ScheduleFreeWrapper(torch.optim.SGD(weights, lr=0.1)),
    ]:
        model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 3))
        optimizer = make(model.parameters())
        for _ in range(3):
            model.train()
            optimizer.train()
            for batch in range(10):
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(inputs[batch]), labels[batch])
                loss.backward()
                optimizer.step()
                results.append(loss.item())
            model.eval()
            optimizer.eval()
            with torch.no_grad():
                results.append(nn.functional.cross_entropy(model(inputs[10]), labels[10]).item())
        results.append(model.state_dict())
    return results
