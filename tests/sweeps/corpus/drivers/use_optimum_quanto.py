"""Quantisation: Quanto's calibration, tuning and freezing of a model with 8-bit weights."""

import torch
from optimum.quanto import Calibration, QTensor, freeze, qfloat8, qint8, quantize
from torch import nn

PACKAGES = ["optimum-quanto"]


def plain(outputs):
    return outputs.dequantize() if isinstance(outputs, QTensor) else outputs


def run():
    batches = torch.randn(25, 8, 16)
    results = []
    for weights, activations in (qint8, qint8), (qfloat8, None):
        model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
        quantize(model, weights=weights, activations=activations)
        if activations:
            with torch.no_grad(), Calibration():
                for inputs in batches[:4]:
                    model(inputs)
        optimizer = torch.optim.Adadelta(model.parameters(), lr=0.5)
        for inputs in batches:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(plain(model(inputs)), inputs[:, :4].argmax(1))
            loss.backward()
            optimizer.step()
            results.append(loss.item())
        freeze(model)
        with torch.no_grad():
            results.append((plain(model.eval()(batches[0])), model.state_dict()))
    return results
