"""The rule `error`: what ended the program."""

import contextlib
import json
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
import torch_simple_trace as st
from harness import (
    ROOT,
    command,
    findings,
    is_all_clear,
    line_of,
    messages,
    python,
    python_file,
    run,
    sampled,
)

CASES = Path(__file__).parent / "error_cases"
BOTH = "check,output=run.trace"
NO_CORE = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"


def only_finding(code, *arguments, trace=BOTH, warm="torch"):
    """Runs a script that fails. Returns its one finding, which it must have printed too."""
    done = python(code, *arguments, trace=trace, warm=warm, check=False)
    [found] = findings(".")
    assert (found["rule"], found["certain"]) == ("error", True)
    assert "check" not in trace or f"simple-trace: {found['message']}" in messages(done)
    return found


def lines_of(found):
    return [call["line"] for call in [found["at"], *found["related"]]]


@pytest.mark.quick
def test_the_fatal_exception_is_told_from_those_that_were_caught():
    found = only_finding("""
        import contextlib, torch
        model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Linear(4, 2))
        with contextlib.suppress(RuntimeError):
            torch.ones(2) + torch.ones(3)
        try:
            model(torch.ones(1, 4))
        finally:
            with contextlib.suppress(RuntimeError):
                torch.ones(2).view(3)
    """)
    assert [found["at"][key] for key in ("op", "module", "line")] == [
        "aten::addmm",
        "Sequential.1",
        7,
    ]
    assert found["parameters"] == ["Sequential.1.bias", "Sequential.1.weight"]


@pytest.mark.quick
def test_a_program_that_catches_its_errors_or_checkpoints_is_healthy():
    done = python(
        """
        import contextlib, torch
        from torch.utils.checkpoint import checkpoint
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU(), torch.nn.Linear(4, 4))
        checkpoint(model, torch.ones(2, 4), use_reentrant=False).sum().backward()
        with contextlib.suppress(RuntimeError):
            torch.ones(2).view(3)
        """,
        trace=BOTH,
        warm="compiler",
    )
    assert done.stderr == "" and findings("run.trace") == []
    assert re.findall("Raised.*", command("summary", "run.trace").stdout)[0].startswith(
        "Raised: aten::view"
    )
    assert "aten::addmm (#" not in command("summary", "run.trace").stdout


def test_an_exception_that_no_op_raised_has_its_own_line_module_and_step():
    found = only_finding(
        """
        import contextlib, torch
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
        optimizer = torch.optim.SGD(model.parameters())
        def closure():
            with contextlib.suppress(RuntimeError):
                torch.ones(2).view(3)
            model(torch.ones(rows, 4)).sum().backward()
        for rows in 3, 2, 1:
            optimizer.step(closure)
        """,
        warm="compiler",
    )
    assert "ValueError" in found["message"] and "more than 1 value per channel" in found["message"]
    at = found["at"]
    assert (at["op"], at["module"], at["line"], at["step"]) == (
        "python::raise",
        "Sequential.1",
        8,
        2,
    )


@pytest.mark.parametrize(
    "handler",
    [
        "raise ValueError('wrapped') from error",
        "sys.exit(1)",
        "sys.excepthook = lambda *_: None; raise",
        "threading.Thread(target=lambda: (threading.main_thread().join(), os._exit(1))).start()"
        "; raise",
    ],
)
def test_the_op_is_found_however_the_exception_leaves(handler):
    found = only_finding(
        f"""
        import os, sys, threading, torch
        try:
            torch.ones(2).view(3)
        except RuntimeError as error:
            torch.zeros(1)
            {handler}
        """,
        warm=None,
    )
    assert (found["at"]["op"], found["at"]["line"]) == ("aten::view", 4)


@pytest.mark.quick
@pytest.mark.parametrize("options", ["", ",shapes=0,where=0,timing=0", ",keep=64KB"])
def test_a_weight_that_a_step_overwrote_names_both_lines(options):
    case = CASES / "gan_step_before_backward.py"
    python_file(case, trace="output=run.trace" + options, warm="compiler", check=False)
    [found] = findings("run.trace")
    assert lines_of(found) == [line_of(f"# {mark}", case) for mark in ("saves", "writes", "raises")]
    assert (found["at"]["module"], found["at"]["node"]) == ("Sequential.2", "AddmmBackward0")
    assert found["parameters"] == ["Sequential.2.weight"]
    assert command("report", "run.trace", "-o", "page.html").returncode == 0


@pytest.mark.parametrize(
    ("save", "write"),
    [
        ("y = x.sigmoid()", "y[0] = 1"),
        ("y = x * other", "other.detach().t_()"),
        ("y = Square.apply(other, x)", "x.add_(1)"),
        ("y = checkpoint(lambda x: x.exp().mul_(2), x, use_reentrant=True)", None),
    ],
)
def test_the_write_is_the_one_that_autograd_noticed(save, write):
    found = only_finding(f"""
        import torch
        from torch.utils.checkpoint import checkpoint
        class Square(torch.autograd.Function):
            forward = staticmethod(lambda ctx, other, x: ctx.save_for_backward(other, x) or x * x)
            backward = staticmethod(lambda ctx, grad: (None, grad * ctx.saved_tensors[1]))
        x = torch.ones(2, 2, requires_grad=True).clone().relu_().clone()
        other = torch.ones(2, 2).add_(1)
        {save}
        {write}
        for tensor in x, y, other: tensor.data.clamp_(-9, 9)
        y.sum().backward()
    """)
    saves, raises = (5, 6) if "Square" in save else (9, 12)
    assert lines_of(found) == [saves, 10 if write else 9, raises]


@pytest.mark.quick
def test_a_second_backward_pass_names_the_line_and_step_of_the_graph():
    found = only_finding(
        """
        import torch
        cell = torch.nn.RNNCell(2, 2)
        optimizer = torch.optim.SGD(cell.parameters())
        hidden = None
        for step in range(5):
            hidden = cell(torch.ones(2), hidden.detach() if 0 < step < 3 else hidden)
            hidden.sum().backward()
            optimizer.step()
        """,
        warm="compiler",
    )
    assert (lines_of(found), found["at"]["step"], found["related"][0]["step"]) == ([7, 8], 2, 3)
    assert "second time through the graph of step 2" in found["message"]


@pytest.mark.parametrize("trace", [BOTH, "output=run.trace"])
def test_the_parameters_that_ddp_waited_for_are_named(trace):
    code = """
        import torch, torch.distributed as dist
        from torch import nn
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.frozen = nn.Linear(2, 2).requires_grad_(False)
                self.body, self.spare, self.head = (nn.Linear(2, 2) for _ in range(3))
                self.head.weight = self.body.weight
            def forward(self, x):
                return self.head(self.body(self.frozen(x)))
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        model = nn.parallel.DistributedDataParallel(Net())
        for _ in range(2):
            model(torch.ones(2)).sum().backward()
    """
    found = only_finding(code, trace=trace, warm="compiler")
    assert found["parameters"] == ["Net.spare.weight", "Net.spare.bias"]


def test_a_node_that_gives_a_bad_gradient_is_named():
    found = only_finding("""
        import torch
        class Narrow(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * 2)
            backward = staticmethod(lambda ctx, grad: grad[:2])
        Narrow.apply(torch.ones(3, requires_grad=True)).sum().backward()
    """)
    assert (found["at"]["node"], found["at"]["line"]) == ("NarrowBackward", 4)


@pytest.mark.parametrize("options", ["", ",shapes=0,where=0"])
@pytest.mark.parametrize("kind", ["single", "foreach"])
def test_optimizer_state_that_does_not_fit_is_named_by_its_parameter(kind, options):
    case = CASES / "optimizer_state_in_another_order.py"
    python_file(case, kind, trace="output=run.trace" + options, warm="compiler", check=False)
    [found] = findings("run.trace")
    assert "`ModuleDict.decoder.bias` is [3] but its `exp_avg` is [16,8]" in found["message"]
    assert found["parameters"][0] == "ModuleDict.decoder.bias"
    assert (found["at"]["line"], found["at"]["phase"]) == (line_of("# raises", case), "optimizer")


@pytest.mark.parametrize("start", sampled(["fork", "forkserver"], ci=["fork"]))
def test_an_op_that_fails_in_a_loaders_worker_is_found_there(start):
    python(
        f"""
        import torch
        rows = [torch.ones(2), torch.ones(2), torch.ones(2), torch.ones(3)]
        def collate(batch):
            return torch.stack(batch)
        if __name__ == "__main__":
            torch.multiprocessing.set_start_method("{start}")
            for batch in torch.utils.data.DataLoader(rows, 2, num_workers=1, collate_fn=collate):
                torch.optim.SGD([batch]).step()
        """,
        trace="output=run.trace",
        check=False,
        warm="compiler",
    )
    [found] = findings("run.trace")
    assert [found["at"][key] for key in ("op", "line", "step")] == ["aten::stack", 5, 1]


def test_a_child_process_that_dies_of_an_exception():
    python(
        """
        import multiprocessing, torch
        def work():
            torch.ones(2).view(3)
        torch.ones(1)
        child = multiprocessing.get_context("fork").Process(target=work)
        child.start()
        child.join()
        """,
        trace="output=run.trace",
        warm="torch",
    )
    [found] = findings(".")
    assert (found["certain"], found["at"]["line"]) == (False, 4)
    assert "ended a child process" in found["message"]


def test_a_thread_that_dies_of_an_exception_is_a_hint():
    code = "import threading, torch\nthreading.Thread(target=lambda: torch.ones(2).view(3)).start()"
    done = python(code, trace=BOTH, warm="torch")
    [found] = findings(".")
    assert not found["certain"] and messages(done) == [f"simple-trace: Hint: {found['message']}"]


def test_a_new_exception_in_a_handler_is_not_blamed_on_the_op_that_was_caught():
    found = only_finding("""
        import torch
        try:
            torch.ones(2).view(3)
        except RuntimeError:
            {}[torch.ones(1).item()]
    """)
    assert found["message"].startswith("KeyError at script.py:6") and lines_of(found) == [6, 4]


def test_an_error_that_is_logged_before_an_exit_is_a_hint():
    code = """
        import torch
        try:
            torch.ones(2).view(3)
        except RuntimeError:
            torch.save(torch.ones(1), "checkpoint")
        raise SystemExit(1)
    """
    python(code, trace="output=run.trace", warm="torch", check=False)
    assert [(one["certain"], one["at"]["line"]) for one in findings(".")] == [
        (False, 4),
        (False, 6),
    ]


def test_a_traceback_that_is_quoted_in_a_message_gives_the_line():
    found = only_finding(
        """
        import torch
        def collate(batch):
            return {}[batch[0]]
        if __name__ == "__main__":
            list(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=collate))
        """
    )
    assert found["at"]["line"] == 4


def test_a_pool_that_kills_its_workers_is_healthy():
    code = """
        import multiprocessing, torch
        def work(size):
            return torch.ones(size).sum().item()
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(work, range(4))
    """
    python(code, trace=BOTH, warm="torch")
    assert is_all_clear("check", ".")


@pytest.mark.parametrize(
    ("death", "status", "words"),
    [
        ("ctypes.string_at(0)", -signal.SIGSEGV, "segmentation fault"),
        ("faulthandler.enable(); ctypes.string_at(0)", -signal.SIGSEGV, "segmentation fault"),
        ("os.abort()", -signal.SIGABRT, "abort"),
        ("os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL, "was killed"),
    ],
)
@pytest.mark.parametrize("inside", [False, True])
def test_a_segfault_an_abort_and_a_kill(death, status, words, inside):
    done = python(
        NO_CORE
        + f"""if True:
        import ctypes, faulthandler, os, signal, torch
        def die(x): {death}
        library = torch.library.Library("mine", "DEF")
        library.define("die(Tensor x) -> ()")
        library.impl("die", die, "CPU")
        {"torch.ops.mine.die" if inside else "die"}(torch.ones(2))
        """,
        trace="output=run.trace",
        warm="torch",
        check=False,
    )
    assert done.returncode in (status, 128 - status)
    [found] = findings("run.trace")
    assert found["certain"] and words in found["message"]
    assert (found["at"]["op"], found["at"]["line"]) == ("mine::die" if inside else "aten::ones", 8)
    assert found["at"]["returned"] != inside


def test_each_earlier_run_that_went_wrong_has_findings_of_its_own():
    endings = "os.abort()", "torch.ones(2).view(3)", "pass", "raise SystemExit(3)", "pass"
    for ending in endings:
        code = f"{NO_CORE}import os, torch\ntorch.ones(1)\n{ending}"
        python(code, trace="output=run.trace", warm="torch", check=False)
    assert findings("run.trace") == []
    found = findings(".")
    assert [one["certain"] for one in found] == [True, True, False]
    for one, words in zip(found, ["SIGABRT", "is invalid", "status 3"], strict=True):
        assert words in one["message"] and one["earlier_run"] in one["message"]


def test_an_exception_that_leaves_a_traced_block_is_certain_only_if_the_process_then_fails():
    code = """
        import sys, torch, torch_simple_trace as st
        try:
            with st.simple_trace(output="run.trace"):
                torch.ones(2).view(3)
        except RuntimeError:
            if sys.argv[1] == "fatal":
                raise
    """
    for ending in "caught", "fatal":
        python(code, ending, warm="torch", check=False)
        [found] = findings("run.trace")
        assert (found["certain"], found["at"]["line"]) == (ending == "fatal", 5)


def test_a_copy_of_a_running_programs_recording_is_no_crash():
    with st.simple_trace(output="run.trace"):
        torch.ones(2)
        shutil.copy("run.trace", "copy.trace")
        assert findings("run.trace") == []
    assert findings("copy.trace") == []


def test_an_exit_that_is_caught_is_no_error():
    code = """
        import contextlib, sys, torch
        with contextlib.suppress(SystemExit):
            try:
                torch.ones(2).view(3)
            except RuntimeError:
                sys.exit(1)
    """
    assert python(code, trace=BOTH).stderr == "" and findings("run.trace") == []


def test_the_prompt_survives_its_exceptions():
    typed = "import torch\ntorch.ones(2).view(3)\n"
    run(sys.executable, "-i", input=typed, trace="output=run.trace")
    assert findings("run.trace") == []


@pytest.mark.quick
def test_it_says_which_rules_a_recording_lacks_the_data_for():
    with st.simple_trace(output="run.trace"), contextlib.suppress(RuntimeError):
        torch.ones(2).view(3)
    assert re.match(
        r"Nothing was found.\nNot checked: nan, .*SIMPLE_TRACE=check",
        command("check", "run.trace").stdout,
    )
    for version in 1, 2:
        done = command(
            "check", ROOT / f"tests/fixtures/version{version}.trace", "--json", check=False
        )
        assert "error" in [lack["rule"] for lack in json.loads(done.stdout)["not_checked"]]
