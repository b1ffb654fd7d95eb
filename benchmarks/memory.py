"""Prints, as JSON, the memory that a long traced run has gained after each tenth of it."""

import argparse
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
    x = torch.ones(4)
    torch.add(x, x)
    before = resident_megabytes()
    gained = []
    with tempfile.TemporaryDirectory() as folder:
        if arguments.text:
            st.enable_simple_trace(output=os.devnull, norms=True)
        else:
            st.enable_simple_trace(output=f"{folder}/run.trace")
        for _ in range(10):
            for _ in range(arguments.ops // 10):
                torch.add(x, x)
            gained.append(round(resident_megabytes() - before, 1))
        st.disable_simple_trace()
    print(json.dumps(vars(arguments) | {"megabytes gained": gained}))


if __name__ == "__main__":
    main()
