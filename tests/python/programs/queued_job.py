"""One rank of a job whose backend behaves as NCCL and XCCL do.

A collective returns at once, the host blocks in a later wait, and a watchdog thread aborts the
process. The arguments name the first collective of each step, and what goes wrong in step 3.
"""

import os
import sys
import threading
import time

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.testing._internal.distributed.fake_pg import FakeStore

kind, fault, rank = sys.argv[1], sys.argv[2], int(os.environ["RANK"])
device = sys.argv[3] if len(sys.argv) > 3 else "cpu"
dist.init_process_group("fake", rank=rank, world_size=2, store=FakeStore())
other_group = dist.new_group([0, 1])
library = torch.library.Library("device", "DEF")
library.define("wait(float seconds) -> ()")
library.impl("wait", time.sleep, "CompositeExplicitAutograd")
symmetric = torch.library.Library("symm_mem", "IMPL")
symmetric.impl("one_shot_all_reduce", lambda x, *others: x.clone(), "CPU")
x = torch.ones(8, device=device)


def first_collective():
    if kind == "plain":
        dist.all_reduce(x, async_op=True)  # plain
    elif kind == "in another group":
        dist.all_reduce(x, group=other_group)  # in another group
    elif kind == "coalesced":
        with dist._coalescing_manager():  # coalesced
            for part in x.chunk(2):
                dist.all_reduce(part)
    elif kind == "functional":
        functional.all_reduce(x, "sum", dist.group.WORLD).wait()  # functional
    elif kind == "symmetric":
        torch.ops.symm_mem.one_shot_all_reduce(x, "sum", "0")  # symmetric
    elif kind == "messages":
        dist.isend(x, 1) if rank == 0 else dist.irecv(x, 0)  # messages
        dist.isend(x, 1) if rank == 0 else dist.irecv(x, 0)


for step in range(4):
    if step == 3 and rank == 1 and fault in ("a rank stalls", "far ahead"):
        print("stalled", flush=True)
        time.sleep(600)
    if step == 3 and rank == 1 and fault == "a rank raises":
        x.view(3)  # the error
    first_collective()
    for _ in range(300 if fault == "far ahead" else 2):
        dist.broadcast(x, 0)

print("queued", flush=True)
if rank == 0:
    threading.Timer(1.6, os.abort).start()
if fault == "a kernel aborts":
    overridden = torch.library.Library("aten", "IMPL")
    overridden.impl("neg", lambda tensor: time.sleep(600), "CPU")
    x.neg()
if fault == "outside an op":
    time.sleep(600)
torch.ops.device.wait(600)  # the wait
