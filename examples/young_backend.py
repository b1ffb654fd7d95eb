"""Importing this loads the backend of cpp/young_backend.cpp. As a script, it runs a model."""

import sys
import types

import torch
from torch import nn

torch.ops.load_library("build/examples/libyoung_backend.so")
torch.utils.rename_privateuse1_backend("young")
torch._register_device_module("young", types.ModuleType("young"))

if __name__ == "__main__":
    torch.default_generator.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
    x = torch.randn(8, 16)
    with torch.no_grad():
        print(model.to(sys.argv[1])(x.to(sys.argv[1])).sum().item())
