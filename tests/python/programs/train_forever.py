"""Trains distilgpt2 until it is killed."""

import os

import torch
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
while True:
    tokens = torch.randint(0, 50257, (2, 64))
    loss = model(tokens, labels=tokens).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(os.getpid(), loss.item(), flush=True)
