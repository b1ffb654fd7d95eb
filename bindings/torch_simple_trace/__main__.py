"""`python -m torch_simple_trace build` compiles the tracer ahead of its first use."""

import argparse
import sys

from torch_simple_trace import _build


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m torch_simple_trace")
    parser.add_argument(
        "command", choices=["build"], help="compile the tracer for the installed torch"
    )
    parser.parse_args()
    try:
        print(_build.library())
    except RuntimeError as error:
        sys.exit(f"simple-trace: {error}")


if __name__ == "__main__":
    main()
