"""Records two runs and compares them."""

import json
import runpy
import sys
from pathlib import Path
from unittest import mock

import torch
import torch_simple_trace as st
from harness import command

CASES = Path(__file__).parent / "diff/diff_cases"
X = torch.randn(16, 16, generator=torch.Generator().manual_seed(0))


def record(program, **options):
    """Records `program(False)` as a.trace and `program(True)` as b.trace.

    What the program returns is freed before the recording ends."""
    for name in "ab":
        torch.manual_seed(0)
        with st.simple_trace(**{"hashes": True, "norms": True} | options, output=f"{name}.trace"):
            program(name == "b")


def diff(*flags, paths=("a.trace", "b.trace")):
    done = command("diff", *paths, "--json", *flags, check=False)
    assert done.returncode != 2, done.stderr
    found = json.loads(done.stdout)
    assert done.returncode == (1 if found["first_difference"] else 3 if found["incomplete"] else 0)
    return found


def first(*flags, **options):
    """The kind of the first difference, and the op on each side."""
    found = diff(*flags, **options)["first_difference"]
    return found and (found["kind"], *(found[side]["op"].split("::")[1] for side in "ab"))


def record_kept(program, **options):
    """The same, but what the program returns outlives the recording."""
    kept = []
    record(lambda b: kept.append(program(b)), **options)
    return kept


def record_script(script, **options):
    def program(b):
        with mock.patch.object(sys, "argv", ["", "ab"[b]]):
            return runpy.run_path(str(script))

    record_kept(program, **options)


def report(*flags):
    return command("diff", "a.trace", "b.trace", *flags, check=False).stdout


def untraced(make):
    with st.no_trace():
        return make()
