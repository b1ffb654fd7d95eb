"""Fine-tunes on two processes, and unfreezes the first layer after a few steps.
The two processes end with different validation scores."""

import os
import tempfile

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn


def train(rank, store):
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    torch.manual_seed(rank)
    net = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 2))
    net[0].requires_grad_(False)
    model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.03, foreach=True)
    for step in range(20):
        if step == 4:
            net[0].requires_grad_(True)
        x = torch.randn(32, 6)
        loss = F.mse_loss(model(x), x[:, :2])
        optimizer.zero_grad()
        loss.backward()
        # certain: ranks_differ of 0.weight
        optimizer.step()
    print(f"rank {rank} sum {net[0].weight.sum():.5f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            train, (f"file://{folder}/store",), nprocs=2, start_method="fork"
        )
