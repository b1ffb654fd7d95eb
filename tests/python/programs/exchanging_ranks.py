"""Records each rank of a job that exchanges rows. The backend is a fake, so nothing fails."""

import os

import torch
import torch.distributed as dist
import torch_simple_trace as st
from torch.testing._internal.distributed.fake_pg import FakeStore


def exchange(way, rank):
    sent = expected = [[1, 2], [2, 4]][rank]
    if way == "splits":
        sent, expected = [[1, 5], [2, 4]][rank], [[1, 2], [5, 4]][rank]
    if way.endswith("wrong") and rank == 0:
        sent = expected = [1, 3]
    if way == "equal":
        dist.all_to_all_single(torch.ones(2 + 2 * rank, 3), torch.ones(2 + 2 * rank, 3))
    elif way.startswith("lists"):
        dist.all_to_all(*([torch.ones(rows, 3) for rows in side] for side in (expected, sent)))
    else:
        dist.all_to_all_single(
            torch.ones(sum(expected), 3), torch.ones(sum(sent), 3), expected, sent
        )


rank = int(os.environ["RANK"])
dist.init_process_group("fake", rank=rank, world_size=2, store=FakeStore())
for way in "splits", "lists", "equal", "splits wrong", "lists wrong":
    with st.simple_trace(output=f"{way}/run.trace"):
        exchange(way, rank)
        dist.all_reduce(torch.ones(1))
