"""Prints, as JSON, what the installed package adds to `import torch` when no trace is asked for.

That is far less than the noise in the import's time, so the entry point is timed on its own.
"""

import json
import os
import statistics
import subprocess
import sys

PROGRAM = """
import importlib.metadata, time, torch
(entry,) = importlib.metadata.entry_points(group="torch.backends", name="simple_trace")
start = time.perf_counter()
entry.load()()
print(time.perf_counter() - start)
"""


def main() -> None:
    environment = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "SIMPLE_TRACE": ""}
    words = [sys.executable, "-c", PROGRAM]
    seconds = [float(subprocess.check_output(words, env=environment)) for _ in range(5)]
    print(
        json.dumps(
            {"milliseconds added to import torch": round(1e3 * statistics.median(seconds), 2)}
        )
    )


if __name__ == "__main__":
    main()
