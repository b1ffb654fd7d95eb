"""Prints, as JSON, each figure that has a target in docs/performance.md, and whether it is met."""

import argparse
import functools
import importlib
import json
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch_simple_trace as st
from modes import MODES, applies, peer
from overhead import compare
from workloads import WORKLOADS, Work

# A single step of a large model varies by a fifth.
FEWEST_ROUNDS = 12
SMALLEST_MEASURABLE = 0.05
PROFILER, PYTHON = "profiler, shapes, no file", "Python mode, norms"
NORMS, HASHES = "recording, norms", "recording, norms,hashes"
TIMED = MODES | {PROFILER: peer(functools.partial(torch.profiler.profile, record_shapes=True))}


def judged(figure: float, most: float) -> dict[str, object]:
    return {"figure": round(figure, 2), "at most": most, "met": figure <= most}


def cost_of(workload: str, seconds: float) -> dict[str, object]:
    is_small, is_large = "width 32" in workload, bool(re.search("width 256|distilgpt2", workload))
    modes = ["untraced", "recording", PROFILER, NORMS, HASHES, "nan", "check"] + [PYTHON] * is_small
    ratios = compare(
        WORKLOADS[workload](), {name: TIMED[name] for name in modes}, seconds, 0.05, FEWEST_ROUNDS
    )
    added = {name: ratios[name] - 1 for name in modes[1:]}
    results: dict[str, object] = {k: v for k, v in ratios.items() if not k.endswith("its file")}
    # A share of next to nothing would be noise.
    if added[PROFILER] > SMALLEST_MEASURABLE:
        results["recording over profiler"] = judged(added["recording"] / added[PROFILER], 0.5)
    if workload in ("one layer, width 32", "rollout"):
        results["check over profiler"] = judged(added["check"] / added[PROFILER], 1)
    if is_small:
        for name in NORMS, "nan":
            results[f"{name} over Python"] = judged(added[name] / added[PYTHON], 0.125)
    if is_large:
        results |= {name: judged(ratios[name], 1.1) for name in (NORMS, "nan")}
        results[HASHES] = judged(ratios[HASHES], 1.4)
    return results


def small_write(rows: int) -> Work:
    buffer, chosen, values = torch.zeros(rows, 256), torch.tensor([3, 5]), torch.ones(2, 256)
    return lambda: buffer.__setitem__(chosen, values)


def mapped_slice(size: int, folder: Path) -> Work:
    tokens = np.memmap(folder / f"{size}.bin", dtype="uint8", mode="w+", shape=(size,))
    return lambda: torch.from_numpy(tokens)[:1024].long()


def cost_by_size(make: Callable[[int], Work], sizes: tuple[int, int]) -> dict[str, object]:
    modes = {name: MODES[name] for name in ("untraced", "nan", "check", "recording, check")}
    return {f"{size:,}": compare(make(size), modes, 2, 0.01) for size in sizes}


def beside_living_tensors(mode: str, folder: Path) -> dict[str, object]:
    """The time of an inference step that keeps its result, beside few and many tensors."""
    model, batch = torch.nn.ReLU(), torch.ones(20_000)

    def seconds(alive: int) -> float:
        with MODES[mode](Path(tempfile.mkdtemp(dir=folder))), torch.no_grad():
            kept = [torch.ones(2) for _ in range(alive)]
            return seconds_for(lambda: kept.extend(model(batch).sum() for _ in range(5000)))

    ratio = statistics.median(seconds(100_000) / seconds(1000) for _ in range(7))
    return judged(ratio, 1.5)


def bytes_for_a_call(workload: str, folder: Path) -> dict[str, object]:
    step, path = WORKLOADS[workload](), Path(tempfile.mkdtemp(dir=folder)) / "run.trace"
    with st.simple_trace(output=path):
        # Each thread takes a slot of 256 KB at once, which a short run would not fill.
        for _ in range(30 if seconds_for(step) > 0.05 else 200):
            step()
    return judged(path.stat().st_size / sum(1 for _ in st.load(path)), 8)


def peak_megabytes(workload: str, mode: str) -> float:
    step = WORKLOADS[workload]()
    with tempfile.TemporaryDirectory() as folder, MODES[mode](Path(folder)):
        for _ in range(40):
            step()
    # Unlike ru_maxrss, this does not start from the parent's.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def added_megabytes(workload: str, mode: str) -> dict[str, object]:
    def in_new_process(name: str) -> float:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.apply(peak_megabytes, (workload, name))

    added = [in_new_process(mode) - in_new_process("untraced") for _ in range(5)]
    return judged(statistics.median(added), 30)


def seconds_for(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def speed_of_tables(path: Path) -> dict[str, object]:
    step = WORKLOADS["width 32"]()
    with st.simple_trace(norms=True, output=path):
        for _ in range(50):
            step()
    batches = importlib.import_module("pyarrow").RecordBatchReader.from_stream
    calls = sum(len(batch) for batch in batches(st.table(path)))
    rounds = [
        (
            seconds_for(lambda: sum(1 for _ in st.load(path))),
            seconds_for(lambda: sum(len(batch) for batch in batches(st.table(path)))),
        )
        for _ in range(5)
    ]
    faster = statistics.median(load / table for load, table in rounds)
    speed = calls / statistics.median(table for _, table in rounds)
    return {
        "calls": calls,
        "million calls per second": round(speed / 1e6, 2),
        "times as fast as load": {"figure": round(faster, 1), "at least": 20, "met": faster >= 20},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="for each workload, about")
    parser.add_argument("--workloads", default="", help="only those that match this pattern")
    arguments = parser.parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    results: dict[str, object] = {"torch": torch.__version__, "threads": torch.get_num_threads()}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        measures: dict[str, Callable[[], object]] = {
            workload: functools.partial(cost_of, workload, arguments.seconds)
            for workload in WORKLOADS
            if applies("torch.profiler", workload)
        } | {
            "small write": lambda: cost_by_size(small_write, (2_500, 250_000)),
            "mapped slice": lambda: cost_by_size(
                functools.partial(mapped_slice, folder=folder), (10 << 20, 1000 << 20)
            ),
            "100,000 living tensors over 1,000": lambda: {
                mode: beside_living_tensors(mode, folder) for mode in ("check", "recording, memory")
            },
            "bytes for a call": lambda: {
                workload: bytes_for_a_call(workload, folder)
                for workload in ("one layer, width 32", "width 32", "distilgpt2", "ResNet-18")
            },
            "resident MB that check adds": lambda: added_megabytes("ResNet-18", "check"),
            "tables": lambda: speed_of_tables(folder / "run.trace"),
        }
        for title, measure in measures.items():
            if re.search(arguments.workloads, title):
                print(f"timing {title} ...", file=sys.stderr)
                results[title] = measure()
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
