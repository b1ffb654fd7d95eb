"""A distributed job that hangs, because its ranks have different numbers of batches:

SIMPLE_TRACE=output=run.trace torchrun --nproc-per-node 2 examples/uneven_batches.py
"""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
batches = torch.ones(5, 4)[dist.get_rank() :: 2]  # three for rank 0, but only two for rank 1
for batch in batches:
    dist.all_reduce(batch.sum())
dist.barrier()
