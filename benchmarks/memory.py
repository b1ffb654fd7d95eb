"""Prints, as JSON, the memory that a long traced run has gained after each tenth of it."""

import argparse
import functools
import json
import os
import tempfile
from pathlib import Path

import torch
import torch_simple_trace as st


def resident_megabytes() -> float:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", type=int, default=10_000_000)
    parser.add_argument("--text", action="store_true", help="text with norms, not a recording")
    arguments = parser.parse_args()
    hundred_ops = functools.partial(torch._foreach_neg_, [torch.ones(4) for _ in range(99)])
    hundred_ops()
    before = resident_megabytes()
    gained = []
    with tempfile.TemporaryDirectory() as folder:
        if arguments.text:
            st.enable_simple_trace(output=os.devnull, norms=True)
        else:
            st.enable_simple_trace(output=f"{folder}/run.trace")
        for _ in range(10):
            for _ in range(arguments.ops // 1000):
                hundred_ops()
            gained.append(round(resident_megabytes() - before, 1))
        st.disable_simple_trace()
    print(json.dumps(vars(arguments) | {"megabytes gained": gained}))


if __name__ == "__main__":
    main()
