"""Splits a network into two pipeline stages of the same shape.
Each process owns other layers under the same names, and both norms start at one."""

import os
import tempfile

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn


def train(rank, store):
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    torch.manual_seed(rank)
    stage = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.Tanh())
    optimizer = torch.optim.Adam(stage.parameters(), lr=0.02)
    data = torch.Generator().manual_seed(7)
    for _ in range(20):
        x, received = torch.randn(32, 8, generator=data), torch.empty(32, 8)
        optimizer.zero_grad()
        if rank == 0:
            hidden = stage(x)
            dist.send(hidden.detach(), 1)
            dist.recv(received, 1)
            hidden.backward(received)
        else:
            dist.recv(received, 0)
            loss = F.mse_loss(stage(received.requires_grad_()), torch.tanh(x))
            loss.backward()
            dist.send(received.grad, 0)
        optimizer.step()
    if rank == 1:
        print(f"loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            train, (f"file://{folder}/store",), nprocs=2, start_method="fork"
        )
