"""What a libtorch program gets, with no Python in its process."""

import collections
import re
import signal
from pathlib import Path

import pytest
import torch
import torch_simple_trace as st
from harness import (
    CPP_BUILD,
    CPP_EXAMPLES,
    ROOT,
    command,
    findings,
    line_of,
    messages,
    run,
    sampled,
)
from torch import nn
from torch.jit._script import script
from torch.jit._trace import trace

PROGRAM = CPP_BUILD / "tests/cpp/libtorch_program"
SOURCE = ROOT / "tests/cpp/programs/libtorch_program.cpp"
TRAINING = ROOT / "examples/cpp/training.cpp"


def top_level(path="run.trace"):
    return [call for call in st.load(path) if call["depth"] == 0]


def record(*arguments):
    run(PROGRAM, *arguments, trace="output=run.trace")
    return top_level()


def place(call):
    return Path(call["file"]).name, call["line"]


def marked(comment):
    return SOURCE.name, line_of(f"// {comment}", SOURCE)


def test_the_rules_for_training_follow_torch_optim():
    for kind in "sgd", "accumulating", "own", "closure":
        assert messages(run(PROGRAM, "optimizers", kind, trace="check")) == []
    # This critic's gradient is never cleared.
    done = run(PROGRAM, "optimizers", "two", trace="check,output=run.trace")
    [found] = findings("run.trace")
    assert (found["rule"], found["certain"]) == ("stale_gradient", False)
    assert found["message"] in done.stderr


@pytest.mark.quick
def test_a_nan_is_named_by_file_line_step_and_scope():
    report = run(CPP_EXAMPLES / "training", trace="nan").stderr
    assert report.startswith("simple-trace: NaN was made by aten::log ")
    assert "when     step 3, forward\n  module   block4\n" in report
    line = line_of(".log(); }", TRAINING)
    assert f"training.cpp:{line}\n" in report.split("inputs")[0]
    assert report.count("simple-trace:") == 1


@pytest.mark.parametrize(
    ("flag", "named"),
    [("--strip-debug", r"program::Root::backward\(\)"), ("--strip-all", r"lean\+0x[0-9a-f]+")],
)
def test_without_debug_information_a_place_is_a_function_or_an_address(flag, named):
    run("strip", flag, PROGRAM, "-o", "lean")
    run("./lean", "custom function", trace="output=run.trace")
    call = next(call for call in top_level() if call["op"] == "aten::cos")
    assert re.fullmatch(named, call["file"]) and call["line"] is None
    assert f"at={call['file']} " in command("show", "run.trace", "--where", "--op", "cos").stdout


@pytest.mark.parametrize("kind", ["sgd", "accumulating", "own", "replaced", "two", "closure"])
def test_steps_and_phases_follow_torch_optim(kind):
    calls = record("optimizers", kind)
    losses = [c for c in calls if c["op"] == "aten::pow.Tensor_Scalar" and c["phase"] == "forward"]
    assert {(call["inputs"][1] - 2, call["step"]) for call in losses} == {(n, n) for n in range(4)}
    assert {place(call) for call in losses} == {marked("loss")}
    for phase in "backward", "optimizer":
        assert {call["step"] for call in calls if call["phase"] == phase} >= {0, 1, 2, 3}
    assert {place(call) for call in calls if call["node"] == "PowBackward0"} == {marked("loss")}
    if kind == "sgd":
        assert {place(call) for call in calls if call["phase"] == "optimizer"} == {marked("update")}


def test_a_loop_without_an_optimizer_has_steps_too():
    calls = record("optimizers", "manual")
    losses = [c for c in calls if c["op"] == "aten::pow.Tensor_Scalar" and c["phase"] == "forward"]
    assert [call["step"] for call in losses] == [0, 1, 2, 3]


def test_a_later_optimizer_takes_over_from_one_that_left_no_sign_of_its_end():
    calls = record("optimizers", "stateless")
    last = [call for call in calls if call["op"] == "aten::pow.Tensor_Scalar" and not call["node"]][
        -1
    ]
    assert last["step"] == last["inputs"][1] - 2 == 29


def test_steps_selects_steps_of_torch_optim():
    done = run(PROGRAM, "optimizers", "sgd", trace="steps=1-2,output=run.trace")
    assert {call["step"] for call in top_level()} == {1, 2} and messages(done) == []


def test_labels_and_scopes_reach_backward_and_unknown_steps_are_not_claimed():
    done = run(PROGRAM, "by hand", 3, trace="nan,hashes,output=run.trace")
    for report in done.stderr, command("nan", "run.trace", check=False).stdout:
        assert "module   net.größe\n  label    encoder.block4\n" in report
    calls = top_level()
    assert {(call["module"], call["label"], place(call)) for call in calls if call["node"]} == {
        ("net.größe", "encoder.block4", marked("labelled"))
    }
    assert {call["step"] for call in calls} == {None}
    texts = [done.stderr, command("check", "run.trace", check=False).stdout]
    texts += [
        command("summary", "run.trace").stdout,
        command("show", "run.trace", "--where").stdout,
    ]
    run(PROGRAM, "by hand", 9, trace="norms,hashes,output=other.trace")
    texts += [command("diff", "run.trace", "other.trace", "--by", "module", check=False).stdout]
    assert "[encoder.block4]" in texts[-1] or "label    encoder.block4" in texts[-1]
    assert not any(re.search(r"steps?[ =]\d", text) for text in texts)
    assert "steps are unknown" in command("show", "run.trace", "--steps", "0").stderr


@pytest.mark.parametrize(("arguments", "step"), [([0], 0), ([3, "numbered"], 3)])
def test_the_first_pass_and_numbered_ones_have_steps(arguments, step):
    live = run(PROGRAM, "by hand", *arguments, trace="nan,output=run.trace").stderr
    for report in live, command("nan", "run.trace", check=False).stdout:
        assert f"when     step {step}, forward" in report


@pytest.mark.parametrize("steps", ["0", "2-3"])
def test_the_option_steps_says_when_steps_are_unknown(steps):
    (message,) = messages(run(PROGRAM, "by hand", 9, trace=f"steps={steps},output=run.txt"))
    assert f"steps={steps} " in message and "steps are unknown" in message


def test_a_custom_backward_has_its_own_line_and_the_forward_one():
    call = next(call for call in record("custom function") if call["op"] == "aten::cos")
    assert place(call) == marked("custom backward")
    assert call["forward_line"] == marked("custom forward")[1]


@pytest.mark.parametrize("kind", sampled(["shared", "own", "new threads"], ci=["own"]))
def test_eight_threads_with_a_guard_for_each_request_lose_no_op(kind):
    requests = 300
    done = run(PROGRAM, "server", kind, requests, trace="output=between.trace")
    assert messages(done) == []
    for thread in range(8):
        calls = top_level(f"thread{thread}.trace" if kind == "own" else "all.trace")
        own = [call for call in calls if call["module"] == str(thread)]
        launched = [call for call in calls if call["inputs"][1:] == [thread]]
        assert (len(own), len(launched)) == (requests * (thread + 1), requests)
        assert len(calls) == (len(own) + requests if kind == "own" else requests * (36 + 8))
        assert kind == "new threads" or len({call["tid"] for call in own}) == 1
    counts = collections.Counter(call["op"] for call in top_level("between.trace"))
    assert counts == {"aten::ones": 1, "aten::cos": 8 * requests}
    assert findings(".") == []


@pytest.mark.parametrize("kind", ["fresh", "buffer"])
def test_a_nan_that_no_op_uses_is_a_hint_while_the_server_runs(kind):
    done = run(PROGRAM, "serve nan", kind, trace="nan=raise,output=run.trace")
    assert done.stdout == "" and done.stderr.count("Hint: NaN was made by aten::log") == 1
    assert done.stderr.endswith("answered\n")
    (hint,) = findings("run.trace")
    assert not hint["certain"] and place(hint["at"]) == marked("served")


def test_a_nan_that_an_op_repairs_is_no_hint_but_any_reports_it():
    assert messages(run(PROGRAM, "serve nan", "repaired", trace="check")) == []
    (message,) = messages(run(PROGRAM, "serve nan", "repaired", trace="nan=any"))
    assert message.startswith("simple-trace: NaN was made by aten::log")
    done = run(PROGRAM, "serve nan", "fresh", trace="nan=RAISE_ANY")
    assert done.stdout.startswith("caught in request 2: NaN was made by aten::log")
    assert done.stdout.count("caught") == 1 and messages(done) == []


class Inner(nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.linear, self.shift = nn.Linear(4, 4), shift

    def forward(self, x):
        y = self.linear(x)  # calls a layer
        return (y.tanh() + self.shift).log()  # in the script


class Outer(nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.blocks = nn.Sequential(Inner(2), Inner(shift))

    def forward(self, x):
        return self.blocks(x)


@pytest.mark.parametrize("make", ["script", "trace"])
def test_torchscript_has_modules_and_lines_in_cpp_and_in_python(make, recorded):
    model = Outer(2)
    model = script(model) if make == "script" else trace(model, torch.ones(2, 4))
    model.save("model.pt")
    with recorded() as from_python:
        for _ in range(4):
            model(torch.ones(2, 4)).sum().backward()
    run(PROGRAM, "script", "model.pt", trace="output=cpp.trace")
    lines = [line_of(f"# {text}", __file__) for text in ("in the script", "calls a layer")]
    for calls in from_python, top_level("cpp.trace"):
        logs = [call for call in calls if call["op"] == "aten::log"]
        assert [call["module"] for call in logs] == ["Outer.blocks.0", "Outer.blocks.1"] * 4
        assert {place(call) for call in logs} == {(Path(__file__).name, lines[0])}
        linear = next(call for call in calls if call["op"] == "aten::linear")
        assert (linear["module"], linear["line"]) == ("Outer.blocks.0.linear", lines[1])
        backward = next(call for call in calls if call["node"] == "LogBackward0")
        assert (backward["module"], backward["line"]) == ("Outer.blocks.1", lines[0])
    assert logs[0]["caller_line"] == marked("enters the script")[1]


def test_non_finite_error_passes_through_torchscript_and_other_errors_are_unchanged():
    model = script(Outer(-2))
    model.save("model.pt")
    wrapped = "The following operation failed in the TorchScript interpreter"
    printed = run(PROGRAM, "script", "model.pt", trace="nan=raise_any").stdout
    assert printed.splitlines() == ["NonFiniteError"] * 4 + [wrapped]
    with (
        st.simple_trace(nan="raise_any"),
        pytest.raises(st.NonFiniteError, match=r"Outer\.blocks\.1"),
    ):
        model(torch.ones(2, 4))
    with pytest.raises(RuntimeError, match=wrapped):
        model(torch.ones(2, 5))


@pytest.mark.parametrize(
    ("how", "number", "words"),
    [
        (0, signal.SIGABRT, "in"),
        (1, signal.SIGSEGV, "in"),
        (2, signal.SIGSEGV, "on another thread, during"),
    ],
)
def test_a_crash_in_a_kernel_is_named_though_nested_ops_have_returned(how, number, words):
    named = f"({number.name}) {words} program::crash -> CPU (#"
    for options in "1", "op=zero_":
        done = run(PROGRAM, "crash", how, trace=options, check=False)
        assert done.returncode == -number and named in done.stdout.splitlines()[-1]
    (message,) = messages(run(PROGRAM, "crash", how, trace="check,output=run.trace", check=False))
    assert named in message and message.endswith(f"libtorch_program.cpp:{marked('crashes')[1]}")
    (found,) = findings("run.trace")
    assert found["certain"] and found["at"]["op"] == "program::crash"


def test_a_crash_outside_any_op_blames_none():
    done = run(PROGRAM, "crash", "outside", trace="1", check=False)
    assert done.returncode == -signal.SIGABRT and "crashed" not in done.stdout
    assert messages(done) == []
