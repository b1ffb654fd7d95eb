"""Prints, as JSON, the size of a recording and the speed and memory use of `summary` and `check`.

It measures a number of training steps first, and then ten times as many. The commands take turns.
"""

import argparse
import dataclasses
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch_simple_trace as st
import transformers
from workloads import WORKLOADS


@dataclasses.dataclass
class Run:
    seconds: float
    megabytes: float
    output: str

    def ops(self) -> int:
        return int(re.findall(r"^(\d+) ops", self.output, re.MULTILINE)[0])


def run_command(*words: str | Path) -> Run:
    # Use GNU time, because a direct child would inherit this process's peak memory.
    command = ["time", "-f", "%M", f"{sys.prefix}/bin/simple-trace", *map(str, words)]
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode > 1:
        raise RuntimeError(done.stderr)
    return Run(
        time.perf_counter() - start, round(int(done.stderr.split()[-1]) / 1024, 1), done.stdout
    )


def masked_gpt2() -> Callable[[], object]:
    """Its masks hold -inf, so the search for NaN has values to follow in every layer."""
    config = transformers.GPT2Config(
        vocab_size=64, n_embd=32, n_layer=4, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config)
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.randint(64, (4, 16))
    mask = (torch.arange(16) < torch.tensor([[16], [12], [9], [14]])).long()

    def step() -> None:
        optimizer.zero_grad()
        model(tokens, attention_mask=mask, labels=tokens).loss.backward()
        optimizer.step()

    return step


def measure(workload: str, steps: int, norms: bool, path: Path) -> dict[str, object]:
    work = masked_gpt2() if workload == "masked GPT-2" else WORKLOADS[workload]()
    with st.simple_trace(output=path, norms=norms):
        for _ in range(steps):
            work()
    rounds = [(run_command("summary", path), run_command("check", path)) for _ in range(7)]
    summary, check = rounds[0]
    seconds = statistics.median(summary.seconds for summary, _ in rounds)
    speed = statistics.median(summary.seconds / check.seconds for summary, check in rounds)
    return {
        "workload": workload,
        "norms": norms,
        "ops": summary.ops(),
        "bytes per op": round(path.stat().st_size / summary.ops(), 1),
        "summary, million ops per second": round(summary.ops() / seconds / 1e6, 2),
        "summary, peak megabytes": summary.megabytes,
        "check, speed relative to summary": round(speed, 2),
        "check, peak megabytes": check.megabytes,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as folder:
        results = [
            measure(workload, count, norms, Path(folder) / f"{workload} {norms} {count}.trace")
            for workload, norms in [("width 32", False), ("width 32", True), ("masked GPT-2", True)]
            for count in (steps, 10 * steps)
        ]
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
