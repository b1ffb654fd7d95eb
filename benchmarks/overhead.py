"""Prints, as JSON, each mode's time as a ratio to untraced.

The modes take turns in a shuffled order, and each ratio is the median over the rounds. A mode that
leaves a file gets a second ratio, which counts the time that it needs to finish the file.
"""

import argparse
import gc
import json
import random
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from modes import MODES, Mode, applies
from workloads import WORKLOADS, Work

FEWEST_ROUNDS = 3


def seconds(work: Work, mode: Mode, repeats: int) -> tuple[float, float | None]:
    """Times one unit of work, without and with its share of the time to finish any output file."""
    gc.collect()
    with tempfile.TemporaryDirectory() as folder:
        with mode(Path(folder)):
            work()  # warm up, since opening a file and filling caches are one-time costs
            start = time.perf_counter()
            for _ in range(repeats):
                work()
            stop = time.perf_counter()
        # The file also holds the calls of the warm-up, so that counts as one more repeat.
        finishing = (time.perf_counter() - stop) / (repeats + 1)
        running = (stop - start) / repeats
        return running, running + finishing if any(Path(folder).iterdir()) else None


def compare(
    work: Work, modes: dict[str, Mode], budget: float, turn: float, fewest: int = FEWEST_ROUNDS
) -> dict[str, float]:
    work()
    gc.freeze()  # otherwise every collection would scan the objects of all imported libraries
    repeats = max(1, round(turn / seconds(work, modes["untraced"], 1)[0]))
    order = random.Random(0)
    untraced: list[float] = []
    ratios: dict[str, list[float]] = {}
    deadline = time.perf_counter() + budget
    while len(untraced) < fewest or time.perf_counter() < deadline:
        shuffled = order.sample(list(modes), len(modes))
        turns = {name: seconds(work, modes[name], repeats) for name in shuffled}
        untraced.append(turns["untraced"][0])
        for name in list(modes)[1:]:
            for suffix, taken in zip(("", ", and its file"), turns[name], strict=True):
                if taken is not None:
                    ratios.setdefault(name + suffix, []).append(taken / untraced[-1])
    gc.unfreeze()
    setting = {"rounds": len(untraced), "untraced ms": round(1e3 * statistics.median(untraced), 4)}
    return setting | {name: round(statistics.median(each), 3) for name, each in ratios.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=45, help="for each workload, about")
    parser.add_argument("--turn", type=float, default=0.05, help="seconds for a mode in a round")
    parser.add_argument("--modes", default="", help="only those that match this pattern")
    parser.add_argument("--workloads", default="", help="only those that match this pattern")
    arguments = parser.parse_args()
    chosen = [name for name in MODES if name == "untraced" or re.search(arguments.modes, name)]
    results: dict[str, object] = {"torch": torch.__version__, "threads": torch.get_num_threads()}
    for name, make in WORKLOADS.items():
        if re.search(arguments.workloads, name):
            print(f"timing {name} ...", file=sys.stderr)
            modes = {mode: MODES[mode] for mode in chosen if applies(mode, name)}
            results[name] = compare(make(), modes, arguments.seconds, arguments.turn)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
