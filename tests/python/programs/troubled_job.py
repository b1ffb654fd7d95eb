"""One rank of a gloo job that goes wrong in the way that its first argument names."""

import datetime
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

fault, rank, ranks = sys.argv[1], int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
timeout = datetime.timedelta(seconds=600)
store = Path("store").resolve().as_uri()
dist.init_process_group("gloo", store, rank=rank, world_size=ranks, timeout=timeout)
pair = dist.new_group([ranks - 2, ranks - 1], timeout=timeout)
is_last = rank == ranks - 1
x = torch.ones(4)
for _ in range(3):
    dist.all_reduce(x)
if rank >= ranks - 2:
    dist.broadcast(x, ranks - 1, group=pair)
    dist.send(x, ranks - 2) if is_last else dist.recv(x, ranks - 1)
dist.gather(x, [x.clone() for _ in range(ranks)] if rank == 0 else None)

if fault == "busy":
    while True:
        dist.all_reduce(x.fill_(1))
elif fault == "stalls" and is_last:
    x.neg()  # the last op
    time.sleep(600)
elif fault == "raises" and is_last:
    x.view(3)  # the error
elif fault == "is killed" and is_last:
    os.kill(os.getpid(), signal.SIGKILL)
elif fault == "cleans up" and is_last:
    try:
        x.view(3)  # on its way
    finally:
        dist.barrier(pair)
elif fault == "evaluates" and is_last:
    while True:
        x.neg()
        time.sleep(0.01)
elif fault == "other tags":
    dist.send(x, 0, tag=1) if is_last else dist.recv(x, 1, tag=2)  # the tags
elif fault == "leaves" and is_last:
    sys.exit(0)
elif fault == "other op" and is_last:
    dist.barrier()  # the other op
elif fault == "other op in a subgroup" and rank >= ranks - 2:
    dist.barrier(pair) if is_last else dist.all_reduce(x, group=pair)  # in the subgroup
elif fault == "other dtype":
    dist.all_reduce(x.int() if is_last else x)  # the other dtype
elif fault == "other group first" and is_last:
    dist.all_reduce(x, group=pair)  # the other group
elif fault == "both receive" and rank >= ranks - 2:
    dist.recv(x, ranks - 2 if is_last else ranks - 1)  # the receive
elif fault == "metric":
    score = torch.zeros(1) / (0 if is_last else 1)
    dist.all_reduce(score)
    score.item()
elif fault == "times out":
    if is_last:
        time.sleep(600)
    dist.all_reduce(x, async_op=True).wait(datetime.timedelta(seconds=3))  # the timeout
dist.all_reduce(x)  # the usual
dist.destroy_process_group()
