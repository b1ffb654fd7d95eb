"""What is timed. Each workload is a function that does one unit of work."""

import concurrent.futures
import importlib
import random
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Work = Callable[[], object]


def tiny_op() -> Work:
    x = torch.ones(4)

    def thousand_additions() -> None:
        for _ in range(1000):
            torch.add(x, x)

    return thousand_additions


def training_step(model: nn.Module, loss: Callable[[], torch.Tensor]) -> Work:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step() -> None:
        optimizer.zero_grad()
        torch.autograd.backward(loss())
        optimizer.step()

    return step


def transformer_step(width: int, batch: int, length: int, compiled: bool = False) -> Work:
    torch.manual_seed(0)
    layers = [
        nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
        for _ in range(4)
    ]
    model = nn.Sequential(nn.Embedding(1000, width), *layers, nn.Linear(width, 1000))
    tokens = torch.randint(0, 1000, (batch, length + 1))

    def loss() -> torch.Tensor:
        logits = model(tokens[:, :-1])
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

    return training_step(model, torch.compile(loss, fullgraph=True) if compiled else loss)


def one_layer_step(width: int) -> Work:
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
    tokens = torch.randn(8, 32, width)
    return training_step(layer, lambda: layer(tokens).square().mean())


def distilgpt2(*, generates: bool) -> Work:
    models = importlib.import_module("transformers").AutoModelForCausalLM
    model = models.from_pretrained("distilbert/distilgpt2").train(not generates)
    tokens = torch.arange(1000, 1128).view(2, 64)
    if generates:
        options = {"min_new_tokens": 8, "max_new_tokens": 8, "pad_token_id": 0}
        return lambda: model.generate(tokens[:1, :8], **options)
    return training_step(model, lambda: model(tokens, labels=tokens).loss)


def resnet18_step() -> Work:
    model = importlib.import_module("timm").create_model("resnet18")
    images, labels = torch.randn(4, 3, 96, 96), torch.arange(4)
    return training_step(model, lambda: nn.functional.cross_entropy(model(images), labels))


def perceptron_step() -> Work:
    """Most of its time goes to ops that write in place."""
    layers = [layer for _ in range(4) for layer in (nn.Linear(512, 512), nn.ReLU(inplace=True))]
    model, batch = nn.Sequential(*layers), torch.randn(64, 512)
    return training_step(model, lambda: model(batch).square().mean())


def rollout() -> Work:
    torch.manual_seed(0)
    policy = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 4))
    observation = torch.randn(8)

    @torch.no_grad()
    def twenty_actions() -> None:
        for _ in range(20):
            choice: Any = torch.distributions.Categorical(logits=policy(observation))
            action = choice.sample()
            choice.log_prob(action)
            action.item()

    return twenty_actions


def ragged_steps() -> Work:
    """Hardly any call repeats an earlier one, since the shapes and the branches keep changing."""
    torch.manual_seed(0)
    experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(4))
    sizes = random.Random(0)

    def loss() -> torch.Tensor:
        x = torch.randn(sizes.randint(1, 12), sizes.randint(1, 40), 16)
        for _ in range(6):
            x = experts[int(x.argmax()) % 4](x[:, sizes.randrange(x.shape[1]) // 4 :])
            x = x.tanh() if x.sum() > 0 else x.flip(1) * sizes.random()
        return x.square().mean()

    step = training_step(experts, loss)
    return lambda: [step() for _ in range(5)]


def on_threads(count: int) -> Work:
    """Ops that spend their time outside Python's lock, shared out among `count` threads."""
    tensors = [[torch.ones(4) for _ in range(99)] for _ in range(count)]
    pool = concurrent.futures.ThreadPoolExecutor(count)

    def share(own: list[torch.Tensor]) -> None:
        for _ in range(200 // count):
            torch._foreach_neg_(own)

    return lambda: list(pool.map(share, tensors))


WORKLOADS: dict[str, Callable[[], Work]] = {
    "tiny op": tiny_op,
    "one layer, width 32": lambda: one_layer_step(32),
    "one layer, width 256": lambda: one_layer_step(256),
    "width 32": lambda: transformer_step(32, batch=4, length=16),
    "width 256": lambda: transformer_step(256, batch=8, length=128),
    "compiled": lambda: transformer_step(256, batch=8, length=128, compiled=True),
    "distilgpt2": lambda: distilgpt2(generates=False),
    "generation": lambda: distilgpt2(generates=True),
    "ResNet-18": resnet18_step,
    "perceptron": perceptron_step,
    "rollout": rollout,
    "ragged": ragged_steps,
    "one thread": lambda: on_threads(1),
    "two threads": lambda: on_threads(2),
}
if torch.cuda.is_available():

    def on_cuda(make: Callable[[], Work]) -> Work:
        with torch.device("cuda"):
            work = make()

        def work_and_wait() -> None:
            work()
            torch.cuda.synchronize()

        return work_and_wait

    WORKLOADS["width 256, CUDA"] = lambda: on_cuda(WORKLOADS["width 256"])
    WORKLOADS["distilgpt2, CUDA"] = lambda: on_cuda(WORKLOADS["distilgpt2"])
