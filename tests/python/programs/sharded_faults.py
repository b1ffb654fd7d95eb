"""Trains a model that is split over two ranks, once for each fault, into a folder of that name."""

import sys

import torch
import torch.distributed as dist
import torch_simple_trace as st
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional


class Net(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.body, self.head, self.fault = nn.Linear(4, 8), nn.Linear(8, 4), fault
        self.gain = nn.Parameter(torch.ones(1)) if fault == "empty shard" else 1

    def forward(self, x):
        hidden = self.body(x * self.gain).tanh()
        return self.head(hidden.detach() if self.fault == "cut" else hidden)


def split(model, strategy, mesh):
    if strategy == "flat":
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    if strategy == "fsdp":
        for module in model.body, model.head, model:
            fully_shard(module, mesh=mesh)
        return model
    plan = {
        "body": ColwiseParallel(use_local_output=strategy == "tensor"),
        "head": RowwiseParallel(use_local_output=strategy == "tensor"),
    }
    return parallelize_module(model, mesh, plan)


def loss_of(scores, fault, mesh):
    def like_scores(tensor):
        is_distributed = isinstance(scores, DTensor)
        return DTensor.from_local(tensor, mesh, [Replicate()]) if is_distributed else tensor

    if fault == "broadcast":
        return functional.mse_loss(scores[:, :1], like_scores(torch.ones(16)))
    if fault == "softmax":
        return functional.cross_entropy(scores.softmax(1), like_scores(torch.arange(16) % 4))
    return (scores - 100).sqrt().mean() if fault == "nan" else (scores - 1).square().mean()


def train(strategy, fault, mesh):
    torch.manual_seed(0)
    net = Net(fault)
    old = list(net.parameters())
    model = split(net, strategy, mesh)
    held = {"replaced": old, "left out": net.head.parameters()}.get(fault, model.parameters())
    optimizer = torch.optim.Adam(held, 1e-3)
    for step in range(14):
        loss = loss_of(model(torch.randn(16, 4)), fault, mesh)
        (loss * {"spike": 50, "state": 1e30}.get(fault, 1) ** (step == 11)).backward()
        if fault == "cleared":
            model.zero_grad()
        if fault != "no step":
            optimizer.step()
        if fault != "stale":
            model.zero_grad()


dist.init_process_group("gloo")
for fault in sys.argv[2:]:
    with st.simple_trace(check=True, output=f"{fault}/run.trace"):
        train(sys.argv[1], fault, init_device_mesh("cpu", (2,)))
dist.destroy_process_group()
