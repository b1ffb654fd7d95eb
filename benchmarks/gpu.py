"""Prints what tracing costs on a GPU, as a line of JSON for each figure as soon as it is known.

On the simulated GPU it only counts launches.
"""

import argparse
import contextlib
import ctypes
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from modes import MODES, Mode
from torch import nn
from torch.nn import functional

Work = Callable[[], object]

CHOSEN = [
    "untraced",
    "recording",
    "nan",
    "check",
    "recording, norms",
    "recording, norms,hashes",
    "recording, rows",
]
SIMULATED_COUNT = getattr(ctypes.CDLL(None), "simulated_gpu_count", None)
IS_REAL = SIMULATED_COUNT is None
# The number of launches hardly depends on the sizes, and the simulation is slow.
WIDTH, WORDS, BATCH, LENGTH = (768, 50304, 8, 1024) if IS_REAL else (192, 512, 2, 128)
HEADS, LAYERS = WIDTH // 64, 12
LAUNCH_TARGETS = {"nan": 1.6, "check": 1.6}
TIME_TARGETS = {"recording": 1.02, "check": 1.2}
BANDWIDTH_TARGETS = {"check": 0.8}


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.to_heads = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.from_heads = nn.Linear(WIDTH, WIDTH)
        hidden = nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), *hidden)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.to_heads(x).chunk(3, dim=-1)
        query, key, value = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.from_heads(mixed.transpose(1, 2).flatten(2))
        result: torch.Tensor = x + self.mlp(x)
        return result


def gpt2_step() -> Work:
    with torch.device("cuda"):
        words, places = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        body = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))
        tokens = torch.randint(WORDS, (BATCH, LENGTH))
    nn.init.normal_(words.weight, std=0.02)
    optimizer = torch.optim.AdamW(nn.ModuleList([words, places, body]).parameters(), fused=True)

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            logits = functional.linear(body(words(tokens) + places.weight), words.weight)
            loss = functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def warmed_up(work: Work, mode: Mode) -> contextlib.ExitStack:
    """Enters the mode and runs once, to exclude compiling the kernel and first reading weights."""
    stack = contextlib.ExitStack()
    stack.enter_context(mode(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
    work()
    torch.cuda.synchronize()
    return stack


def launches(work: Work, mode: Mode) -> int:
    with warmed_up(work, mode):
        if SIMULATED_COUNT is not None:
            before = SIMULATED_COUNT(0)
            work()
            torch.cuda.synchronize()
            return int(SIMULATED_COUNT(0) - before)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            work()
            torch.cuda.synchronize()
    on_gpu = [e.name for e in profile.events() or [] if e.device_type.name == "CUDA"]
    return sum(not name.startswith(("Memcpy", "Memset")) for name in on_gpu)


def seconds(work: Work, mode: Mode, repeats: int) -> float:
    with warmed_up(work, mode):
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / repeats


def time_ratios(work: Work, rounds: int, repeats: int) -> dict[str, float]:
    order = random.Random(0)
    turns = [
        {name: seconds(work, MODES[name], repeats) for name in order.sample(CHOSEN, len(CHOSEN))}
        for _ in range(rounds)
    ]
    return {name: statistics.median(t[name] / t["untraced"] for t in turns) for name in CHOSEN[1:]}


def bandwidth(size: int, dtype: torch.dtype, rounds: int, repeats: int) -> dict[str, float]:
    """The bandwidth of the tracer's kernel, as a fraction of the bandwidth of a copy.

    The kernel's time is taken to be the time that tracing adds to the copy. The copy moves twice as
    many bytes, because it both reads and writes.
    """
    source = torch.randn(size // dtype.itemsize, dtype=dtype, device="cuda")
    target = torch.empty_like(source)
    ratios = time_ratios(lambda: target.copy_(source), rounds, repeats)
    return {name: 0.5 / (ratios[name] - 1) for name in CHOSEN[3:]}


def show(figure: str, by_mode: Mapping[str, float], targets: Mapping[str, float]) -> None:
    for mode, value in by_mode.items():
        line = {"figure": figure, "mode": mode, "value": round(value, 3)}
        print(json.dumps(line | {"target": targets.get(mode)}), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    setting = {"torch": torch.__version__, "device": torch.cuda.get_device_name()}
    print(json.dumps(setting), flush=True)
    step = gpt2_step()
    step()
    untraced = launches(step, MODES["untraced"])
    show("launches of a GPT-2 step", {"untraced": untraced}, {})
    ratios = {}
    for name in CHOSEN[1:]:
        ratios[name] = launches(step, MODES[name]) / untraced
        show("launches, as a ratio", {name: ratios[name]}, LAUNCH_TARGETS)
    if IS_REAL:
        show("time of a GPT-2 step, as a ratio", time_ratios(step, rounds, 10), TIME_TARGETS)
        for dtype in torch.float32, torch.bfloat16:
            shares = bandwidth(1 << 30, dtype, rounds, 50)
            show(f"bandwidth on 1 GB of {dtype}", shares, BANDWIDTH_TARGETS)
    else:
        # The result is meaningless in the simulation, but running it keeps this code tested.
        bandwidth(1 << 20, torch.bfloat16, 1, 1)
    # Only counts can fail, since times depend on what else the machine is doing.
    return any(ratios[name] > most for name, most in LAUNCH_TARGETS.items())


if __name__ == "__main__":
    sys.exit(main())
