"""Trains a real model correctly for 24 steps, in the way that the argument names."""

import sys

import timm
import torch
import transformers
from torch.nn import functional

WAY = sys.argv[-1]
STEPS = 24
torch.manual_seed(0)


def image_model(name, **sizes):
    model = timm.create_model(name, num_classes=5, **sizes)
    return model, lambda: functional.cross_entropy(
        model(torch.randn(4, 3, 32, 32)), torch.randint(5, (4,))
    )


def language_model(config):
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    run = torch.compile(model) if WAY == "compiled" else model

    def loss():
        tokens = (torch.randint(60, (2, 1)) + torch.arange(6)) % 64
        return run(tokens, labels=tokens).loss

    return model, loss


sizes = {"vocab_size": 64, "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
if WAY == "resnet":
    model, compute_loss = image_model("resnet10t")
elif WAY == "vit":
    model, compute_loss = image_model(
        "vit_tiny_patch16_224", img_size=32, depth=2, drop_path_rate=0.2
    )
elif WAY == "experts":  # twelve tokens cannot keep 32 experts busy
    model, compute_loss = language_model(
        transformers.MixtralConfig(
            **sizes,
            intermediate_size=16,
            num_key_value_heads=2,
            num_local_experts=32,
            output_router_logits=True,
        )
    )
else:  # its embeddings are tied
    model, compute_loss = language_model(
        transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    )

if WAY == "resnet":
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, nesterov=True, foreach=True)
else:
    optimizer = torch.optim.AdamW(
        model.parameters(), 1e-3, fused=WAY == "fused" or None, foreach=WAY == "foreach" or None
    )
schedule = transformers.get_linear_schedule_with_warmup(
    optimizer, 10**7 if WAY == "warm_up" else 0, 10**8
)
half = {"scaled": torch.float16, "bfloat16": torch.bfloat16}.get(WAY)
# The first steps overflow at this scale, and are skipped.
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30, enabled=WAY == "scaled")
batches = 12 if WAY == "accumulation" else 1
for _ in range(2 * STEPS if WAY == "scaled" else STEPS):
    for _ in range(batches):
        with torch.autocast("cpu", dtype=half, enabled=half is not None):
            loss = compute_loss() / batches
        scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    schedule.step()
    optimizer.zero_grad(set_to_none=WAY not in ("accumulation", "foreach"))
