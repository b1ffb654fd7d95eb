"""Run it with torchrun. At step 2, rank 1 takes the logarithm of a negative number."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(4):
    prices = torch.rand(8, 4) + (-1 if (dist.get_rank(), step) == (1, 2) else 1)
    optimizer.zero_grad()
    features = prices.log()
    model(features).square().mean().backward()
    optimizer.step()
dist.barrier()
dist.destroy_process_group()
