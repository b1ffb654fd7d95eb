"""Fine-tunes distilgpt2 as a scorer, with the silent fault that the argument names, if any."""

import os
import sys

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.nn import functional

FAULT = sys.argv[-1]
torch.manual_seed(0)


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = transformers.AutoModel.from_pretrained("distilbert/distilgpt2")
        self.body.wte.requires_grad_(False)
        self.body.h[:4].requires_grad_(False)
        self.topic, self.score = nn.Linear(768, 4), nn.Linear(768, 1)

    def forward(self, tokens):
        hidden = self.body(tokens).last_hidden_state[:, -1]
        if FAULT == "no_gradient":
            hidden = torch.tensor(hidden)  # no_gradient
        hidden = functional.layer_norm(hidden, (768,)).to(self.topic.weight.dtype)
        topics = self.topic(hidden).float()
        return topics.softmax(-1) if FAULT == "double_activation" else topics, self.score(
            hidden
        ).float()


model = run = Scorer().train()
if FAULT == "update_lost":
    model.body.h[5].ln_2.bfloat16().register_forward_pre_hook(
        lambda _, inputs: inputs[0].bfloat16()
    )
    model.body.h[5].ln_2.register_forward_hook(lambda _, __, output: output.float())
if "RANK" in os.environ:
    dist.init_process_group("gloo")
    wrapper = nn.parallel.DistributedDataParallel(model)
    run = model if FAULT == "ranks_differ" else wrapper
    torch.manual_seed(dist.get_rank())
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-5)
if FAULT == "not_updated":
    model.topic = nn.Linear(768, 6)

outputs = []
for step in range(24):
    tokens = torch.randint(1000, 2000, (4, 8))
    wanted = tokens[:, :1].float().sin()
    if FAULT == "spike" and step == 15:
        tokens[0, 0] = 0
    if FAULT == "spike":
        wanted = 1500 / (tokens[:, :1] + 1)  # spike
    topics, scores = run(tokens)
    loss = functional.cross_entropy(topics, tokens[:, -1] % 4)  # double_activation
    wanted = wanted[:, 0] if FAULT == "broadcast" else wanted
    loss += functional.mse_loss(scores, wanted)  # broadcast
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()  # stale_gradient, update_lost
    if FAULT != "stale_gradient":
        optimizer.zero_grad()
    if FAULT == "leak":
        outputs.append(model.body.wpe(tokens % 64))  # leak
