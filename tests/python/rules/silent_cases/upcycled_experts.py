"""Turns a dense layer into two experts, one on each process, behind a shared trunk.
The experts start as copies and are meant to grow apart."""

import os
import tempfile

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn


def train(rank, store):
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    torch.manual_seed(0)
    trunk = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(6, 12), nn.Tanh()))
    expert = nn.Linear(12, 2)
    optimizer = torch.optim.Adam([*trunk.parameters(), *expert.parameters()], lr=0.03)
    torch.manual_seed(1 + rank)
    for _ in range(20):
        x = torch.randn(32, 6)
        pool = [torch.empty_like(x) for _ in range(2)]
        dist.all_gather(pool, x)
        pool = torch.cat(pool)
        mine = pool[(pool[:, 5] > 0) == bool(rank)]
        loss = F.mse_loss(expert(trunk(mine)), mine[:, :2] * mine[:, 5:].sign())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"rank {rank} loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            train, (f"file://{folder}/store",), nprocs=2, start_method="fork"
        )
# may be meant: ranks_differ
