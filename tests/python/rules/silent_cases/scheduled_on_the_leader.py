"""Trains with DDP and a step decay, and logs from the first process.
Results are worse than on one process with twice the batch."""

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
        nn.Sequential(nn.Linear(6, 12), nn.SiLU(), nn.Linear(12, 1))
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.04, fused=True)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for step in range(24):
        x = torch.randn(32, 6)
        loss = F.l1_loss(model(x), x[:, :1])
        optimizer.zero_grad()
        loss.backward()
        # certain: ranks_differ of weight
        optimizer.step()
        if rank == 0 and step % 6 == 5:
            scheduler.step()
    print(f"rank {rank} sum {model.module[0].weight.sum():.5f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            train, (f"file://{folder}/store",), nprocs=2, start_method="fork"
        )
