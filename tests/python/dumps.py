"""Finds dumps, and runs their scripts where the tracer cannot be imported."""

import re
from pathlib import Path

import torch
from harness import python_file

RECURS, DOES_NOT_RECUR, CANNOT_TELL = 1, 0, 2

WITHOUT_TRACER = """
import runpy, sys
assert "torch_simple_trace" not in sys.modules
sys.modules["torch_simple_trace"] = None
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def dumps(folder="dumps"):
    return sorted(Path(folder).glob("*"))


def load(dump, name="inputs.pt"):
    return torch.load(dump / name, weights_only=True)


def replay(dump, *arguments, status=RECURS, warm="compiler", env=None):
    """What the script prints, after checking its exit status."""
    Path("without_tracer.py").write_text(WITHOUT_TRACER)
    done = python_file(
        "without_tracer.py", dump / "replay.py", *arguments, check=False, warm=warm, env=env
    )
    assert done.returncode == status and "Traceback" not in done.stderr, done.stdout + done.stderr
    assert "The replay itself failed" not in done.stdout
    return done.stdout


def advised(report):
    """The `at=` that a report gives for a second run."""
    return re.search(r"run again with (at=\S+)", report)[1]
