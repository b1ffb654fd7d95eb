"""Two ranks train on the same batches, on their own, and as two jobs. Each way has a folder."""

import torch
import torch.distributed as dist
import torch_simple_trace as st


def train(way, rows):
    with st.simple_trace(check=True, output=f"{way}/run.trace"):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(6, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for x in torch.utils.data.DataLoader(rows, batch_size=16):
            optimizer.zero_grad()
            (model(x) - x[:, :1]).square().mean().backward()
            optimizer.step()


torch.manual_seed(0)
rows = torch.randn(384, 6)
dist.init_process_group("gloo")
train("shared", rows)
train("split", rows[dist.get_rank() :: 2])
dist.destroy_process_group()
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
train("apart", rows)
dist.destroy_process_group()
