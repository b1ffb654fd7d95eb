"""Trains a small GPT-2 correctly on several ranks, in the way that the argument names."""

import contextlib
import sys

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

WAY = sys.argv[-1]
dist.init_process_group("gloo")
torch.manual_seed(0)
config = transformers.GPT2Config(
    vocab_size=64, n_embd=32, n_head=2, n_layer=2, bos_token_id=0, eos_token_id=0
)
model = transformers.GPT2LMHeadModel(config).train()
if WAY == "fsdp2":
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for part in *model.transformer.h, model:
        fully_shard(part, mesh=mesh)
else:
    model = DistributedDataParallel(model, gradient_as_bucket_view=WAY == "bucket_views")
if WAY == "zero":
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-3)
else:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

torch.manual_seed(dist.get_rank())
for step in range(24):
    for is_last in False, True:
        tokens = (torch.randint(60, (2, 1)) + torch.arange(6)) % 64
        with contextlib.nullcontext() if is_last or WAY == "fsdp2" else model.no_sync():
            model(tokens, labels=tokens).loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad(set_to_none=step < 12)
dist.destroy_process_group()
