"""A warm Python reports what its script did, or the tests that use it would prove nothing."""

import signal
from pathlib import Path

import pytest
from harness import python

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("code", "status", "said"),
    [
        ("pass", 0, ""),
        ("assert False, 'wrong'", 1, "AssertionError: wrong"),
        ("raise SystemExit(3)", 3, ""),
        ("raise SystemExit('no')", 1, "no"),
        ("import os; os.abort()", -signal.SIGABRT, ""),
        ("import os; os.kill(os.getpid(), 9)", -signal.SIGKILL, ""),
    ],
)
def test_the_ending_is_the_scripts(code, status, said):
    done = python(code, warm="torch", check=False)
    assert (done.returncode, done.stderr.rstrip().split("\n")[-1]) == (status, said)


def test_a_script_gets_its_own_arguments_folder_and_environment_and_leaves_nothing():
    code = """
        import atexit, os, sys, torch
        print(__name__, *sys.argv, os.getenv("COLOUR"), "torch_simple_trace" in sys.modules)
        atexit.register(print, "ended")
        torch.ones(1)
    """
    first = python(code, "a", warm="torch", env={"COLOUR": "red"}, trace="output=t.txt")
    assert first.stdout == "__main__ script.py a red True\nended\n"
    assert "aten::ones" in Path("t.txt").read_text()  # a forked process would add its pid
    assert python(code, warm="torch").stdout == "__main__ script.py None False\nended\n"
