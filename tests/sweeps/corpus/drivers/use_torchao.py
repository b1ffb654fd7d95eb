"""Quantisation: torchao's quantisation-aware training, and its conversion to integer weights."""

import copy

import torch
from torch import nn
from torchao import quantization
from torchao.quantization.granularity import PerGroup
from torchao.quantization.qat import QATConfig

PACKAGES = ["torchao"]


def run():
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 8))
    original = copy.deepcopy(model)
    config = quantization.Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32))
    quantization.quantize_(model, QATConfig(config, step="prepare"))
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    for inputs in torch.randn(30, 8, 32):
        loss = nn.functional.cross_entropy(model(inputs), inputs[:, :8].argmax(1))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    quantization.quantize_(model, QATConfig(config, step="convert"))
    outputs = []
    with torch.no_grad():
        outputs.append(model.eval()(inputs))
        for config in (
            quantization.Int8WeightOnlyConfig(),
            quantization.Int8DynamicActivationInt8WeightConfig(),
            quantization.Float8WeightOnlyConfig(),
        ):
            quantized = copy.deepcopy(original).eval()
            quantization.quantize_(quantized, config)
            outputs.append(quantized(inputs))
            outputs.append(quantization.utils.compute_error(original(inputs), outputs[-1]).item())
    return losses, outputs
