"""Shards the optimizer's state over two processes under DDP, with accumulation.
Each process steps half of the tensors and then broadcasts them."""

import os
import tempfile

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn


def train(rank, store):
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    torch.manual_seed(rank)
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 2))
    )
    weights = list(model.parameters())
    optimizer = torch.optim.Adam(weights[rank::2], lr=0.03)
    for _ in range(16):
        first, second = torch.randn(2, 16, 6)
        model.zero_grad()
        with model.no_sync():
            F.mse_loss(model(first), first[:, :2]).backward()
        F.mse_loss(model(second), second[:, :2]).backward()
        optimizer.step()
        for index, p in enumerate(weights):
            dist.broadcast(p.data, index % 2)
    print(f"rank {rank} sum {sum(p.sum() for p in weights):.5f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            train, (f"file://{folder}/store",), nprocs=2, start_method="fork"
        )
