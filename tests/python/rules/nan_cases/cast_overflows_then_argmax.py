"""Inference in float16 picks a class from NaN scores, and nothing looks wrong."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 3)).half().eval()
readings = torch.tensor([[1.0, 2.0, 3.0, 90000.0]])
with torch.inference_mode():
    features = readings.half()  # origin: aten::_to_copy forward
    print(model(features).argmax().item())
