"""Prints, as JSON, the time and memory that `check` takes for a job with 1,024 ranks.

The recordings are copies of those of a real job with two ranks, one of which makes a NaN.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
STEPS = 30


def check(folder: Path, cores: set[int]) -> tuple[float, int, int]:
    """Its seconds, its peak memory in MB, and the lines of its report."""
    # Use GNU time, because a direct child would inherit this process's peak memory.
    done = subprocess.run(
        ["time", "-f", "%e %M", f"{sys.prefix}/bin/simple-trace", "check", folder],
        capture_output=True,
        text=True,
        preexec_fn=lambda: os.sched_setaffinity(0, cores),
    )
    if "rank     617" not in done.stdout:
        raise RuntimeError(f"check did not name the rank: {done.stdout}{done.stderr}")
    seconds, kilobytes = done.stderr.split()[-2:]
    return float(seconds), int(kilobytes) // 1024, done.stdout.count("\n")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        program = ROOT / "tests/python/programs/job_with_a_fault.py"
        variables = {"WORLD_SIZE": "2", "SIMPLE_TRACE": "norms,keep=4MB,output=run.trace"}
        ranks = [
            subprocess.Popen(
                [sys.executable, program, "nan", str(STEPS)],
                cwd=folder,
                env=os.environ | variables | {"RANK": rank, "GLOO_SOCKET_IFNAME": "lo"},
            )
            for rank in "01"
        ]
        for rank in ranks:
            rank.wait()
        job = folder / "job"
        multiply = ROOT / "tests/sweeps/multiply_ranks.py"
        subprocess.run([sys.executable, multiply, folder, job], check=True)
        cores = os.sched_getaffinity(0)
        rounds = [(check(job, cores), check(job, {min(cores)})) for _ in range(3)]
        stored = sum(path.stat().st_blocks * 512 for path in job.iterdir())
    results = {
        "gigabytes of recordings": round(stored / 1e9, 2),
        "cores": len(cores),
        "seconds": statistics.median(every[0] for every, _ in rounds),
        "times as fast as on one core": round(statistics.median(b[0] / a[0] for a, b in rounds), 2),
        "peak megabytes": max(every[1] for every, _ in rounds),
        "lines in the report": rounds[0][0][2],
    }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
