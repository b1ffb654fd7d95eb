"""The `torch.backends` entry point, which every `import torch` runs.

It is separate from the package so that a program that asks for no trace imports nothing else.

PYTEST_DONT_REWRITE keeps pytest from warning that a module of its plugin was imported before it.
"""

import os
import sys


def autoload() -> None:
    if not (os.environ.get("SIMPLE_TRACE") or os.environ.get("IPEX_SIMPLE_TRACE")):
        return
    try:
        from torch_simple_trace._switches import obey_environment

        obey_environment()
    except Exception as error:  # anything raised here would break `import torch`
        print(f"simple-trace: not tracing: {error}", file=sys.stderr)
