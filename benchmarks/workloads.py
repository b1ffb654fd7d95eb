"""What is timed. Each workload is a function that does one unit of work."""

from collections.abc import Callable

import torch
from torch import nn

Work = Callable[[], object]


def tiny_op() -> Work:
    x = torch.ones(4)

    def thousand_additions() -> None:
        for _ in range(1000):
            torch.add(x, x)

    return thousand_additions


def transformer_step(width: int, batch: int, length: int) -> Work:
    torch.manual_seed(0)
    layers = [
        nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
        for _ in range(4)
    ]
    model = nn.Sequential(nn.Embedding(1000, width), *layers, nn.Linear(width, 1000))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    tokens = torch.randint(0, 1000, (batch, length + 1))

    def step() -> None:
        logits = model(tokens[:, :-1])
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()

    return step


WORKLOADS: dict[str, Callable[[], Work]] = {
    "tiny op": tiny_op,
    "width 32": lambda: transformer_step(32, batch=4, length=16),
    "width 256": lambda: transformer_step(256, batch=8, length=128),
}
