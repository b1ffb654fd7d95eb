"""One training step of a small language model. It knows nothing of the tracer:

SIMPLE_TRACE=norms,depth=1 python examples/train_step.py
"""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(
    nn.Embedding(100, 32),
    nn.TransformerEncoderLayer(32, nhead=4, dim_feedforward=64, batch_first=True),
    nn.Linear(32, 100),
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
tokens = torch.randint(0, 100, (4, 17))

logits = model(tokens[:, :-1])
loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
torch.autograd.backward(loss)
optimizer.step()
print(f"loss {loss.item():.4f}")
