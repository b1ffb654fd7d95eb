"""Records two ranks that disagree on their collectives. The backend is a fake, so nothing hangs."""

import os

import torch
import torch.distributed as dist
import torch_simple_trace as st
from torch.testing._internal.distributed.fake_pg import FakeStore

rank = int(os.environ["RANK"])
dist.init_process_group("fake", rank=rank, world_size=2, store=FakeStore())
for fault in "agree", "shape", "order", "missing":
    with st.simple_trace(hashes=True, output=f"{fault}.trace"):
        dist.all_reduce(torch.ones(2))
        x = torch.ones(3 + (fault == "shape" and rank)).cos()
        if fault == "order" and rank == 1:
            dist.broadcast(x, 0)
        if fault != "missing" or rank == 0:
            dist.all_reduce(x)
