"""Prints, as JSON, the size of a recording and how `simple-trace summary` copes with it.

It does so for some transformer steps, and then for ten times as many.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch_simple_trace as st
from workloads import WORKLOADS


def measure(steps: int, path: Path) -> dict[str, float]:
    work = WORKLOADS["width 32"]()
    with st.simple_trace(output=path):
        for _ in range(steps):
            work()
    # GNU time, since a direct child would inherit this process's peak memory.
    command = ["time", "-f", "%M", f"{sys.prefix}/bin/simple-trace", "summary", str(path)]
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        seconds.append(time.perf_counter() - start)
    ops = int(re.findall(r"^(\d+) ops", done.stdout, re.MULTILINE)[0])
    return {
        "ops": ops,
        "bytes per op": round(path.stat().st_size / ops, 1),
        "summary, million ops per second": round(ops / sorted(seconds)[2] / 1e6, 2),
        "summary, peak megabytes": round(int(done.stderr) / 1024, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as folder:
        results = [measure(n, Path(folder) / f"{n}.trace") for n in (steps, 10 * steps)]
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
