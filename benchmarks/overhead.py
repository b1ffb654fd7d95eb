"""Prints, as JSON, each mode's time as a ratio to untraced.

The modes take turns in a shuffled order, and each ratio is the median over the rounds. A mode that
writes a file is timed until the file is finished; the others only while the workload runs.
"""

import argparse
import gc
import json
import random
import re
import statistics
import tempfile
import time
from pathlib import Path

import torch
from modes import MODES, Mode
from workloads import WORKLOADS, Work

SECONDS_PER_TURN = 0.05


def seconds(work: Work, mode: Mode, repeats: int) -> float:
    gc.collect()
    with tempfile.TemporaryDirectory() as folder:
        with mode(Path(folder)):
            work()  # a long run pays only once for opening a file and filling caches
            start = time.perf_counter()
            for _ in range(repeats):
                work()
            stop = time.perf_counter()
        # Finishing also deals with the warm-up's ops.
        finishing = time.perf_counter() - stop if any(Path(folder).iterdir()) else 0
    return (stop - start) / repeats + finishing / (repeats + 1)


def compare(work: Work, modes: list[str], rounds: int) -> dict[str, float]:
    repeats = max(1, round(SECONDS_PER_TURN / seconds(work, MODES["untraced"], 2)))
    order = random.Random(0)
    times: dict[str, list[float]] = {name: [] for name in modes}
    for _ in range(rounds):
        for name in order.sample(modes, len(modes)):
            times[name].append(seconds(work, MODES[name], repeats))
    untraced = times.pop("untraced")
    return {"untraced ms": round(1e3 * statistics.median(untraced), 2)} | {
        name: round(statistics.median(t / u for t, u in zip(turns, untraced, strict=True)), 3)
        for name, turns in times.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--modes", default="", help="only those that match this pattern")
    parser.add_argument("--workloads", default="", help="only those that match this pattern")
    arguments = parser.parse_args()
    modes = [name for name in MODES if name == "untraced" or re.search(arguments.modes, name)]
    results = {
        name: compare(make(), modes, arguments.rounds)
        for name, make in WORKLOADS.items()
        if re.search(arguments.workloads, name)
    }
    setting = {"torch": torch.__version__, "threads": torch.get_num_threads()}
    print(json.dumps(setting | results, indent=2))


if __name__ == "__main__":
    main()
