"""Probes a DTensor on two ranks, with each backend."""

import os

import torch
import torch.distributed as dist
import torch_simple_trace as st
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard


def model(x, name):
    y = x * 2
    st.log_tensor(y, f"{name}/y")
    st.print("{}/only {}", name, y, rank=1)
    return (y * 3).to_local().sum()


dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2,))
with st.simple_trace(output="run.trace"):
    for backend in None, "eager", "aot_eager", "inductor":
        run = torch.compile(model, backend=backend, fullgraph=True) if backend else model
        shard = torch.full((4,), dist.get_rank() + 1.0)
        run(DTensor.from_local(shard, mesh, [Shard(0)]).requires_grad_(), str(backend)).backward()
calls = st.load(f"run.rank{dist.get_rank()}.trace")
os.write(1, f"collectives {sum('c10d' in call['op'] for call in calls)}\n".encode())
dist.destroy_process_group()
