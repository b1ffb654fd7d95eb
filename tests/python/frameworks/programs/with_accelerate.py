"""Trains a small GPT-2 under Accelerate. Start it on two ranks; only rank 1 has the fault."""

import accelerate
import torch
import transformers
from planting import LEAN, Planted

accelerator = accelerate.Accelerator(
    cpu=True, gradient_accumulation_steps=2, mixed_precision="bf16" if LEAN else "no"
)
torch.manual_seed(0)
config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2)
model = transformers.GPT2LMHeadModel(config)
planted = model.transformer.h[1].mlp.act = Planted()
planted.step = lambda: steps if planted.training and accelerator.process_index == 1 else None
if LEAN:
    model.gradient_checkpointing_enable({"use_reentrant": False})
loader = torch.utils.data.DataLoader(torch.randint(0, 50, (32, 8)), 2)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)


def evaluate():
    with torch.no_grad():
        losses = [model.eval()(tokens, labels=tokens).loss for tokens in loader]
    accelerator.print(accelerator.gather(torch.stack(losses)).mean().item())
    model.train()


evaluate()
steps = 0
for tokens in loader:
    with accelerator.accumulate(model):
        accelerator.backward(model(tokens, labels=tokens).loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    steps += accelerator.sync_gradients
evaluate()
accelerator.end_training()
