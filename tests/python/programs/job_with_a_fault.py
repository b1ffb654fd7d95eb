"""One rank of a DDP job. The arguments are what goes wrong, and the number of steps."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

fault, steps = sys.argv[1], int(sys.argv[2])
rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
is_odd = rank == ranks - 1
attempt = len(list(Path().glob(f"began.{rank}.*")))
Path(f"began.{rank}.{attempt}").touch()
store = Path(f"store.{attempt}").resolve().as_uri()
dist.init_process_group("gloo", store, rank=rank, world_size=ranks)
if fault == "restart":
    fault, is_odd = ("error", is_odd) if attempt == 0 else ("nan", rank == 1)

torch.manual_seed(0)
model = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
wrapper = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
mask = nn.Transformer.generate_square_subsequent_mask(6)
torch.manual_seed(rank)
for step in range(steps):
    strikes = step == steps - 3 and (is_odd or fault.endswith("everywhere"))
    batch = torch.rand(4, 6, 16)
    if strikes and fault.startswith("nan"):
        batch = (batch - 0.5).log()  # the NaN
    if strikes and fault.startswith("error"):
        batch.view(7 + 4 * rank)  # the error
    if strikes and fault == "hang":
        time.sleep(600)
    if strikes and fault == "mismatch":
        dist.barrier()
    outputs = wrapper(batch, mask)
    if fault == "broadcast":
        (outputs[:, 0, :1] - batch[:, 0, 0]).square().mean().backward()  # the broadcast
    else:
        outputs.square().mean().backward()
    if strikes and fault == "drift":
        nn.utils.clip_grad_norm_(model.parameters(), 1e-4)
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
# gloo's threads need Python's lock once more after a backward pass. If Python is shutting down by
# then, torch aborts, with or without the tracer.
time.sleep(0.3)
