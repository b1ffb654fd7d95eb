"""A DDP step whose backward pass ends on a device's thread, as on CUDA. Rank 0 makes an Inf."""

import os
import time
from pathlib import Path

import torch.distributed as dist
import torch_simple_trace as st
from late_device import torch


class Slow(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        time.sleep(0.5)


def main(rank):
    dist.init_process_group("gloo", Path("store").resolve().as_uri(), rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    side = torch.ones(1).to("late").requires_grad_()
    with st.simple_trace(norms=True, output="run.trace"):
        out = model(torch.ones(1, 4))
        loss = (out * 0).sqrt().sum() if rank == 0 else out.sum()
        torch.autograd.backward([loss, Slow.apply(side)], [None, torch.ones(1).to("late")])
        optimizer.step()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
