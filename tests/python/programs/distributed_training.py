"""Trains a small transformer on two ranks, with a loader worker and autocast."""

import hashlib
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, parallel

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2,))
torch.manual_seed(0)
layers = [nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True) for _ in range(2)]
model = nn.Sequential(nn.Embedding(50, 16), *layers, nn.Linear(16, 50))
if sys.argv[1] == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
    torch.manual_seed(dist.get_rank())
elif sys.argv[1] == "fsdp":
    for module in *layers, model:
        fully_shard(module, mesh=mesh)
    torch.manual_seed(dist.get_rank())
else:
    plan = {"linear1": parallel.ColwiseParallel(), "linear2": parallel.RowwiseParallel()}
    for layer in layers:
        parallel.parallelize_module(layer, mesh, plan)

if sys.argv[2:] == ["fault"] and dist.get_rank() == 1:
    steps = iter(range(9))

    def spoil(module, inputs, output):
        return output / (1 - next(steps))  # the fault

    layers[1].norm1.register_forward_hook(spoil)

optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
texts = torch.randint(0, 50, (12, 9))
for tokens in torch.utils.data.DataLoader(texts, 4, num_workers=1, multiprocessing_context="fork"):
    with torch.autocast("cpu"):
        logits = model(tokens[:, :-1])
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

digest = hashlib.sha256()
for weight in model.parameters():
    local = weight.to_local() if isinstance(weight, DTensor) else weight
    digest.update(local.detach().numpy().tobytes())
os.write(1, f"weights {dist.get_rank()} {digest.hexdigest()}\n".encode())
dist.destroy_process_group()
