"""Prints, as JSON, the time and memory that `diff`, `report` and the tree need for long runs.

It measures a tenth of the requested calls first, and then all of them. The second run differs from
the first from the start and has extra ops in every step. This is the hard case for the diff, which
must align the runs without any equal hashes to guide it. It does the same for runs of different
shapes, and also gives the size of a recording with `rows`.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
import torch_simple_trace as st
from reading import run_command
from torch import nn
from workloads import WORKLOADS

OPS_PER_STEP = 3200
OPS_PER_SMALL_STEP = 500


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
        "tree": run_command("show", a, "--format", "tree"),
        "report": run_command("report", a, "-o", folder / "page.html"),
    }.items():
        results[f"{name}, times summary"] = round(run.seconds / summary.seconds, 1)
        results[f"{name}, peak megabytes"] = run.megabytes
    return results | {"page kilobytes": (folder / "page.html").stat().st_size // 1024}


def measure_rows(ops: int, folder: Path) -> dict[str, float]:
    """One batch against two micro-batches. The tensors are small, to keep the files so."""
    paths = [folder / f"rows {parts} {ops}.trace" for parts in (1, 2)]
    for parts, path in enumerate(paths, 1):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(12)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        with st.simple_trace(rows=True, output=path):
            for _ in range(ops // OPS_PER_SMALL_STEP):
                optimizer.zero_grad()
                for batch in torch.randn(16, 8).chunk(parts):
                    (model(batch).square().mean() / parts).backward()
                optimizer.step()
    summary, diff = run_command("summary", paths[0]), run_command("diff", *paths, "--rtol=1e-3")
    return {
        "ops with rows": summary.ops(),
        "diff by rows, seconds": round(diff.seconds, 1),
        "diff by rows, times summary": round(diff.seconds / summary.seconds, 1),
        "diff by rows, peak megabytes": diff.megabytes,
    }


def measure_sizes(workload: str, folder: Path) -> dict[str, object]:
    work = WORKLOADS[workload]()
    work()
    sizes: dict[str, object] = {"workload": workload}
    for name, rows in ("norms,hashes", False), ("rows", True):
        path = folder / f"{workload} {name}.trace"
        with st.simple_trace(norms=True, hashes=True, rows=rows, output=path):
            work()
        sizes[f"kilobytes for a step, {name}"] = path.stat().st_size // 1024
    return sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", type=int, default=10_000_000)
    ops = parser.parse_args().ops
    with tempfile.TemporaryDirectory() as folder:
        results: list[object] = [
            each(count, Path(folder))
            for each in (measure, measure_rows)
            for count in (ops // 10, ops)
        ]
        for workload in "width 32", "width 256", "distilgpt2", "generation", "ResNet-18":
            results.append(measure_sizes(workload, Path(folder)))
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
