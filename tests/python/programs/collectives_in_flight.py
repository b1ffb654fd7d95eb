"""Rank 0 handles buffers that rank 1, which is late, has yet to fill."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist


def view(rank):
    if rank == 1:
        return dist.send(torch.ones(4), 0)
    buffer = torch.full((4,), 7.0)
    work = dist.irecv(buffer, 1)
    for _ in range(100):
        torch.zeros(2)
    buffer.view(2, 2)
    work.wait()
    buffer.sum()
    buffer.view(4, 1)


def wait(rank):
    ops = torch.ops._c10d_functional
    x = torch.ones(2).sub(rank).log()
    (y,) = ops.wait_tensors(ops.all_reduce_coalesced([x], "sum", dist.group.WORLD.group_name))
    if rank == 0:
        y.mul(2).sum().item()


def main(rank):
    dist.init_process_group("gloo", Path("store").resolve().as_uri(), rank=rank, world_size=2)
    time.sleep(0.3 * rank)
    globals()[sys.argv[1]](rank)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
