"""Splits a block over two ranks in each way that an argument names, into a folder of that name."""

import sys

import torch
import torch.distributed as dist
import torch_simple_trace as st
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def summed(tensor):
    dist.all_reduce(tensor := tensor.clone())
    return tensor


class Block(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.way, self.norm = way, nn.LayerNorm(8)
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8, bias=False)
        nn.init.zeros_(self.up.bias)  # a shard that starts alike on the ranks

    def forward(self, x):
        normed = self.norm(x)
        if self.way.startswith("torch"):
            return self.down(self.up(normed).relu())
        if self.way != "by hand, not summed":
            normed.register_hook(summed)
        part = self.down(self.up(normed).relu())
        return part + (summed(part.detach()) - part.detach())


def train(way):
    rank = dist.get_rank()
    torch.manual_seed(0 if way.startswith("torch") else rank)
    block = Block(way)
    if way.startswith("torch"):
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(block, init_device_mesh("cpu", (2,)), plan)
    optimizer = torch.optim.SGD(block.parameters(), 0.1, foreach=False)
    torch.manual_seed(rank if way == "torch, other batches" else 9)
    for batch in torch.randn(4, 16, 8):
        optimizer.zero_grad()
        (block(batch) - batch).square().mean().backward()
        if way == "by hand, one clips" and rank == 0:
            block.norm.weight.grad.mul_(0.1)
        optimizer.step()


dist.init_process_group("gloo")
for way in sys.argv[1:]:
    with st.simple_trace(check=True, output=f"{way}/run.trace"):
        train(way)
dist.destroy_process_group()
