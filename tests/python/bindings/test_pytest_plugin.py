"""`pytest --simple-trace=OPTIONS`."""

import re
from pathlib import Path

import pytest
from harness import findings, interpreter, run, sampled

TESTS = """
import pytest, sys, torch

def step(x):
    w = torch.ones(3, requires_grad=True)
    (w * x).log().sum().backward()

def test_ok(): step(torch.ones(3))
def test_bad(): step(torch.zeros(3))
def test_bad_at_the_same_line(): step(torch.zeros(3))
def test_bad_elsewhere(): (torch.ones(3, requires_grad=True) - 2).sqrt().sum().backward()
def test_overflow(): (torch.ones(3, requires_grad=True) * 1e3).exp().sum().backward()
def test_ok_again(): step(torch.ones(3))
def test_metric(): torch.ones(0).mean().item()
def test_expected_error():
    with pytest.raises(RuntimeError):
        torch.ones(2) + torch.ones(3)
def test_expected_exit():
    with pytest.raises(SystemExit):
        try: torch.ones(2).view(3)
        except RuntimeError: sys.exit(2)
def test_skipped(): pytest.skip()
"""
BAD = {
    "test_bad": "log",
    "test_bad_at_the_same_line": "log",
    "test_bad_elsewhere": "sqrt",
    "test_overflow": "exp",
}


def run_pytest(*arguments, tests=TESTS, warm="torch", **options):
    Path("test_them.py").write_text(tests)
    Path("pytest.ini").write_text("[pytest]\n")
    words = "-m", "pytest", "-p", "no:hypothesispytest", "-q", *arguments
    return run(interpreter(warm), *words, check=False, **options)


def reports_by_test(done):
    parts = re.split(r"^_+ (test_\w+) _+$", done.stdout.partition("\n=== ")[0], flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


@pytest.mark.parametrize(
    "options", [pytest.param("nan", marks=pytest.mark.quick), " Check ", "check=raise"]
)
def test_each_bad_test_fails_with_its_own_report_and_a_hint_is_a_warning(options):
    done = run_pytest(f"--simple-trace={options}")
    assert "4 failed, 5 passed, 1 skipped, 1 warning" in done.stdout
    reports = reports_by_test(done)
    assert reports.keys() == BAD.keys()
    for name, op in BAD.items():
        assert f"was made by aten::{op} (#" in reports[name] and "step 0" in reports[name]
    assert re.search(
        r"test_metric\n.*SimpleTraceHint: Hint: NaN was made by aten::mean", done.stdout
    )


def test_the_variable_raises_in_each_bad_test_too():
    assert reports_by_test(run_pytest(trace="nan=raise")).keys() == BAD.keys()


def test_a_test_that_raises_keeps_its_traceback_and_gets_the_explanation():
    tests = (
        "import torch\ndef test_it():\n"
        " y = torch.ones(2).requires_grad_().exp()\n y += 1\n y.sum().backward()"
    )
    report = reports_by_test(run_pytest("--simple-trace=check", tests=tests))["test_it"]
    assert "E  " in report and "aten::add_.Tensor at test_them.py:4 overwrote it" in report


def test_a_recording_has_each_failure_and_its_own_steps_but_no_expected_one():
    tests = """if True:
        import pytest, torch, unittest
        def test_ends_a_step():
            with torch.no_grad(): torch.nn.ReLU()(torch.ones(1)).neg()
        def test_one(): torch.ones(2).view(3)
        class Case(unittest.TestCase):
            def test_other(self): torch.ones(2).view(3)
        @pytest.mark.xfail
        def test_known(): torch.ones(2).view(5)
    """
    done = run_pytest("--simple-trace=check,output=run.trace", tests=tests)
    assert done.stdout.count("Captured simple-trace call") == 2
    assert [(one["at"]["line"], one["at"]["step"]) for one in findings("run.trace")] == [
        (5, 0),
        (7, 0),
    ]


def test_ignore_and_bad_options():
    assert "2 failed" in run_pytest("--simple-trace=nan,ignore=test_them.py:6").stdout
    done = run_pytest("--simple-trace=nna")
    assert done.returncode == 4 and "did you mean 'nan'" in done.stderr


def test_without_the_option_neither_torch_nor_the_package_is_imported():
    tests = (
        "import sys\ndef test_it(): assert not {'torch', 'torch_simple_trace'} & set(sys.modules)"
    )
    assert run_pytest(tests=tests, warm=None).returncode == 0


CHILDREN = """
import multiprocessing, os, pytest, torch

def train(sign):
    torch.nn.Parameter(sign * torch.ones(2)).log().sum().backward()

@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("sign", [-1, 1], ids=["bad", "good"])
def test_child(method, sign):
    child = multiprocessing.get_context(method).Process(target=train, args=[sign])
    child.start(), child.join()
"""


@pytest.mark.parametrize("options", sampled(["check", "check=raise"], ci=["check"]))
def test_a_finding_in_a_child_process_fails_its_test(options):
    done = run_pytest(f"--simple-trace={options}", tests=CHILDREN)
    assert re.findall(r"^FAILED .*\[(.*)\]", done.stdout, re.M) == ["bad-fork", "bad-spawn"]
    assert done.stdout.count("\nIn a child process: NaN was made by aten::log") == 2


def test_a_test_whose_check_was_incomplete_gets_a_warning():
    tests = """
import os, torch
def test_stopped():
    torch.ones(1), os.truncate("run.trace", 0), torch.ones(1)
def test_whole():
    torch.ones(1)
"""
    done = run_pytest("--simple-trace=check,output=run.trace", tests=tests)
    assert "2 passed, 1 warning" in done.stdout
    assert "SimpleTraceHint: Incomplete: the recording stopped before the program" in done.stdout
