"""Runs a pretrained model and prints a digest of every bit of its results."""

import hashlib
import sys

import torch

torch.manual_seed(0)
if sys.argv[1] == "distilgpt2":
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    tokens = torch.randint(0, 50257, (2, 16))
    loss = model(tokens, labels=tokens).loss
else:
    import timm

    model = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).train()
    logits = model(torch.randn(2, 3, 64, 64))
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor([1, 2]))
loss.backward()
torch.optim.SGD(model.parameters(), lr=0.01).step()

digest = hashlib.sha256()
for tensor in loss, *(p.grad for p in model.parameters()), *model.state_dict().values():
    digest.update(tensor.detach().numpy().tobytes())
print("digest", digest.hexdigest())
