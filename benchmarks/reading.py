"""Prints, as JSON, the size of a recording and the speed and memory use of `simple-trace summary`.

It measures a number of transformer steps first, and then ten times as many.
"""

import argparse
import dataclasses
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch_simple_trace as st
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


def measure(steps: int, path: Path) -> dict[str, float]:
    work = WORKLOADS["width 32"]()
    with st.simple_trace(output=path):
        for _ in range(steps):
            work()
    median = sorted((run_command("summary", path) for _ in range(5)), key=lambda run: run.seconds)[
        2
    ]
    return {
        "ops": median.ops(),
        "bytes per op": round(path.stat().st_size / median.ops(), 1),
        "summary, million ops per second": round(median.ops() / median.seconds / 1e6, 2),
        "summary, peak megabytes": median.megabytes,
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
