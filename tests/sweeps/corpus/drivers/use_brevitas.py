"""Quantisation: Brevitas calibrates a 4-bit network, and then trains it with quantisation."""

import brevitas.nn as qnn
import torch
from brevitas.graph.calibrate import bias_correction_mode, calibration_mode
from brevitas.quant import Int32Bias
from torch import nn

PACKAGES = ["brevitas"]


def run():
    images, labels = torch.randn(24, 8, 1, 12, 12), torch.randint(4, (24, 8))
    model = nn.Sequential(
        qnn.QuantIdentity(bit_width=4, return_quant_tensor=True),
        qnn.QuantConv2d(1, 6, 3, bias=True, weight_bit_width=4, bias_quant=Int32Bias),
        qnn.QuantReLU(bit_width=4, return_quant_tensor=True),
        nn.MaxPool2d(2),
        nn.Flatten(),
        qnn.QuantLinear(150, 4, bias=True, weight_bit_width=4),
    )
    model.eval()
    with torch.no_grad():
        for mode in calibration_mode, bias_correction_mode:
            with mode(model):
                for batch in images[:4]:
                    model(batch)
    model.train()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    losses = []
    for batch, targets in zip(images, labels, strict=True):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(batch), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, model.eval()(images[0]), model.state_dict()
