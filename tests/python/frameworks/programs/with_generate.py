"""Samples from distilgpt2 with a padded batch, and then runs a beam search."""

import torch
import transformers
from planting import LEAN, Planted

torch.manual_seed(0)
model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
planted = model.transformer.h[3].mlp.act = Planted()
passes = iter(range(100))
planted.step = lambda: next(passes)
if LEAN:
    model.gradient_checkpointing_enable()
mask = torch.arange(6) >= torch.tensor([[0], [2]])
prompt = {"inputs": torch.randint(1, 1000, (2, 6)), "attention_mask": mask.long()}
common = {"max_new_tokens": 4, "min_new_tokens": 4, "pad_token_id": 0, "no_repeat_ngram_size": 2}
with torch.autocast("cpu", enabled=LEAN):
    print(model.generate(**prompt, **common, do_sample=True, top_k=20, top_p=0.9))
    print(model.generate(**prompt, **common, num_beams=2))
