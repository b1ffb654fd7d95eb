"""Optimizers: several from pytorch-optimizer that keep a history or step twice."""

import pytorch_optimizer as po
import torch
from torch import nn

PACKAGES = ["pytorch-optimizer"]


def run():
    results = []
    for make in [
        lambda model: po.create_optimizer(model, "adamp", lr=1e-2, use_lookahead=True),
        lambda model: po.Shampoo(model.parameters(), lr=1e-2, momentum=0.9),
        lambda model: po.SOAP(model.parameters()),
        lambda model: po.Ranger21(model.parameters(), num_iterations=25, lr=1e-2),
        lambda model: po.Adan(model.parameters()),
        lambda model: po.AdaFactor(model.parameters()),
        lambda model: po.MADGRAD(model.parameters()),
        lambda model: po.SAM(model.parameters(), torch.optim.SGD, lr=0.05, momentum=0.9),
    ]:
        model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 3))
        optimizer = make(model)
        for inputs in torch.randn(25, 16, 8):
            labels = inputs[:, :3].argmax(1)
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(inputs), labels)
            loss.backward()
            if isinstance(optimizer, po.SAM):
                optimizer.first_step(zero_grad=True)
                nn.functional.cross_entropy(model(inputs), labels).backward()
                optimizer.second_step(zero_grad=True)
            else:
                optimizer.step()
            results.append(loss.item())
        results.append(model.state_dict())
    return results
