"""Trains under DDP, and lets the ranks' weights part in the way that the argument names."""

import sys

import torch
import torch.distributed as dist
import torch_simple_trace as st
from torch import nn

WAY = sys.argv[-1]
torch.ones(1)  # programs often run ops before they join their job
dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1))
wrapper = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.05)


def reduce_nothing(state, bucket):
    done = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done


if WAY == "hook":
    wrapper.register_comm_hook(None, reduce_nothing)
if WAY == "load" and dist.get_rank() == 0:
    nn.init.normal_(model[0].weight)
for step in range(8):
    run = model if WAY == "bypass" or (WAY == "personalise" and step >= 3) else wrapper
    run(torch.randn(16, 4)).square().mean().backward()
    if WAY == "clip" and step >= 3 and dist.get_rank() == 0:
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    if step in (1, 6):
        with st.no_trace():
            model(torch.randn(16, 4))
    if WAY == "sharpness":
        nudge = 0.05 * torch.randn(8, 4)
        model[0].weight.data.add_(nudge).sub_(nudge)
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
