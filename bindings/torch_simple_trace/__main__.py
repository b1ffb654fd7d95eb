"""`python -m torch_simple_trace build` compiles the tracer ahead of its first use."""

import argparse
import sys

from torch_simple_trace import _build


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m torch_simple_trace")
    parser.add_argument(
        "command",
        choices=["build", "libraries"],
        help="build compiles the tracer for the installed torch; libraries also prints all that a "
        "native program must load, as a value for LD_PRELOAD",
    )
    command = parser.parse_args().command
    try:
        print(*([_build.library()] if command == "build" else _build.libraries()), sep=":")
    except RuntimeError as error:
        sys.exit(f"simple-trace: {error}")


if __name__ == "__main__":
    main()
