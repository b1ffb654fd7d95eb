"""A saved weight was already NaN."""

import io

import numpy as np
import torch
import torch_simple_trace as st
from torch import nn

torch.manual_seed(0)
model = nn.Linear(3, 3)
saved = io.BytesIO()
with st.no_trace():
    weight = torch.tensor(np.where(np.eye(3), np.nan, 1), dtype=torch.float32)
    torch.save({"weight": weight, "bias": torch.zeros(3)}, saved)
saved.seek(0)
model.load_state_dict(torch.load(saved))  # origin: aten::copy_ input
print(model(torch.ones(3)).sum().item())
