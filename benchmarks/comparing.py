"""Prints, as JSON, the time and memory that `simple-trace diff` and `report` need for long runs.

It measures a tenth of the requested calls first, and then all of them. The second run differs from
the first from the start and has extra ops in every step. This is the hard case for the diff, which
must align the runs without any equal hashes to guide it.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
import torch_simple_trace as st
from reading import run_command
from workloads import WORKLOADS

OPS_PER_STEP = 3200


def record(path: Path, steps: int, differs: bool) -> None:
    work = WORKLOADS["width 32"]()
    with st.simple_trace(norms=True, hashes=True, output=path):
        for step in range(steps):
            with torch.autocast("cpu", enabled=differs and step == 0):
                work()
            if differs:
                torch.ones(2).sum().item()


def measure(ops: int, folder: Path) -> dict[str, float]:
    a, b = folder / f"a{ops}.trace", folder / f"b{ops}.trace"
    for path in a, b:
        record(path, ops // OPS_PER_STEP, differs=path == b)
    summary = min((run_command("summary", a) for _ in range(3)), key=lambda run: run.seconds)
    results: dict[str, float] = {"ops": summary.ops(), "summary seconds": round(summary.seconds, 2)}
    for name, run in {
        "diff, equal runs": run_command("diff", a, a),
        "diff": run_command("diff", a, b),
        "report": run_command("report", a, "-o", folder / "page.html"),
    }.items():
        results[f"{name}, times summary"] = round(run.seconds / summary.seconds, 1)
        results[f"{name}, peak megabytes"] = run.megabytes
    return results | {"page kilobytes": (folder / "page.html").stat().st_size // 1024}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", type=int, default=10_000_000)
    ops = parser.parse_args().ops
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps([measure(count, Path(folder)) for count in (ops // 10, ops)], indent=2))


if __name__ == "__main__":
    main()
