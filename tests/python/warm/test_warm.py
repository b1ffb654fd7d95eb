"""A warm Python reports what its script did, or the tests that use it would prove nothing."""

import signal
import subprocess
from pathlib import Path

import pytest
from harness import interpreter, python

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


def test_a_request_to_stop_reaches_the_script():
    code = """if True:
        import signal, sys, time
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(5))
        print("ready"), time.sleep(600)
    """
    with subprocess.Popen([interpreter("torch"), "-c", code], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
    assert process.returncode == 5


def test_a_kind_has_the_modules_of_those_before_it_and_of_none_after_it():
    code = "import sys; print(*(name in sys.modules for name in ('torch', 'torch._dynamo')))"
    assert python(code, warm="compiler").stdout == "True True\n"
    assert python(code, warm="torch").stdout == "True False\n"
