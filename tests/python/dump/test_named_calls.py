"""`at=` and `stop=` take the indexes that reports print."""

import re
import signal
import textwrap
from pathlib import Path

import pytest
import torch_simple_trace as st
from dumps import DOES_NOT_RECUR, advised, dumps, load, replay
from harness import (
    CPP_BUILD,
    CPP_EXAMPLES,
    PROGRAMS,
    ROOT,
    command,
    line_of,
    long_limit,
    messages,
    python,
    python_file,
    python_with_late_device,
    run,
    torchrun,
)

TRAINING = """
    import torch
    from torch import nn

    class Model(nn.Module):
        def forward(self, x):
            secret = "in forward"
            masked = x.masked_fill(x > 9, -torch.inf)
            root = nn.functional.normalize(masked, dim=0).sqrt()  # the root
            print("after the root")
            return root.sum()

    for number in 1.0, 0.0:
        x = torch.tensor([number, 2.0], requires_grad=True)
        Model()(x).backward()  # the pass
    print("finished")
"""
HOOK = """
    import sys

    def look():
        frame = sys._getframe(1)
        print("stopped in", frame.f_code.co_name, frame.f_lineno, frame.f_locals.get("secret"))
        if "x" in frame.f_locals:
            print("x holds", frame.f_locals["x"].cpu().tolist())
"""


def index_in(report):
    return re.search(r"\(#([^)]+)\)", report)[1]


def index_of(op, code=TRAINING):
    python(code, trace="output=run.trace", warm="torch")
    return next(call["index"] for call in st.load("run.trace") if call["op"] == op)


@pytest.fixture
def hook():
    Path("hook.py").write_text(textwrap.dedent(HOOK))
    return {"PYTHONBREAKPOINT": "hook.look"}


@pytest.mark.quick
def test_the_diffs_two_commands_save_both_sides():
    program = ROOT / "examples/two_versions.py"
    for name in "old", "new":
        python_file(program, name, trace=f"norms,hashes,output={name}.trace", warm="torch")
    report = command("diff", "old.trace", "new.trace", check=False).stdout
    for options, name in re.findall(r"SIMPLE_TRACE=(\S+) <the command that made (\w+)", report):
        python_file(program, name, trace=options, warm="torch")
    [a], [b] = dumps("dumps/a"), dumps("dumps/b")
    assert (load(a)["eps"], load(b)["eps"]) == (1e-6, 1e-5)
    assert load(a)["input"].equal(load(b)["input"])
    replay(a, status=DOES_NOT_RECUR)


def test_any_call_can_be_named_and_one_that_never_comes_is_reported():
    inside_kernel, composite = index_of("aten::fill_.Scalar"), index_of("aten::expand_as")
    options = f"dump=dumps, AT = #{inside_kernel},{composite},99999"
    done = python(TRAINING, trace=options, warm="torch")
    assert {dump.name for dump in dumps()} == {f"fill_-{inside_kernel}", f"expand_as-{composite}"}
    assert messages(done)[-1].endswith("at=99999 matched nothing among the calls of this process")
    assert done.stdout.endswith("finished\n") and " OP: " not in done.stdout


def test_an_error_in_the_named_call_recurs():
    code = "import contextlib, torch\nwith contextlib.suppress(Exception): torch.eye(2).view(3)"
    python(code, trace=f"dump=dumps,at={index_of('aten::view', code)}", warm="torch")
    replay(dumps()[0])


def test_a_crash_says_how_to_save_its_op_and_that_is_saved_before_it_runs():
    program = CPP_BUILD / "tests/cpp/libtorch_program", "crash", "1"
    option = advised(run(*program, trace="dump=dumps", check=False).stderr)
    assert run(*program, trace=f"dump=dumps,{option}", check=False).returncode == -signal.SIGSEGV
    assert load(dumps()[0])["x"].tolist() == [1, 1]


THREADS = """
    import sys, threading, torch

    def work(number):
        first.wait() if number != int(sys.argv[1]) else None
        torch.full([2], 1.5 - number).log().sum().item()
        first.set()

    first = threading.Event()
    threads = [threading.Thread(target=work, args=[number]) for number in range(3)]
    torch.ones(2).neg().neg()
    for thread in threads:
        thread.start()
"""


def test_a_threads_calls_have_the_same_index_whichever_thread_is_first():
    live = python(THREADS, 0, trace="nan,output=run.trace", warm="torch").stderr
    index = index_in(live)
    assert re.fullmatch(r"thread-\d+:\d+", index)
    assert index_in(command("check", "run.trace", check=False).stdout) == index
    assert index in {call.get("full_index") for call in st.load("run.trace")}
    python(THREADS, 2, trace=f"dump=dumps,ignore=script.py,at={index.title()}", warm="torch")
    [dump] = dumps()
    assert load(dump)["self"].tolist() == [-0.5, -0.5]


def test_a_workers_call():
    program = PROGRAMS / "loader_with_a_silent_clip.py", "fork", "batched"
    python_file(*program, trace="norms,output=run.trace", warm="compiler")
    index = index_in(command("nan", ".", check=False).stdout)
    done = python_file(*program, trace=f"dump=dumps,ignore=*,at={index}", warm="compiler")
    [dump] = dumps()
    assert load(dump)["other"] == 0 and "matched nothing" not in done.stderr


def test_a_bare_index_means_each_ranks_main_thread():
    torchrun(PROGRAMS / "distributed_training.py", "ddp", trace="dump=dumps,at=3", warm="compiler")
    assert [re.sub(r"-.*-", " ", dump.name) for dump in dumps()] == ["rank0 3", "rank1 3"]


@pytest.mark.quick
def test_stop_calls_the_chosen_hook_in_the_users_frame(hook):
    index = index_of("aten::div.Tensor")  # torch's own Python calls it
    done = python(TRAINING, trace=f"stop={index}", env=hook, warm="torch")
    assert done.stdout.splitlines()[:3] == [
        f"stopped in forward {line_of('# the root', 'script.py')} in forward",
        "x holds [1.0, 2.0]",
        "after the root",
    ]
    assert messages(done) == [
        f"simple-trace: stop={index} stops before aten::div.Tensor (#{index})"
    ]


def test_stop_at_nan_passes_masks_by_and_names_the_forward_line(hook):
    done = python(TRAINING, trace="stop=NaN", env=hook, warm="torch")
    assert done.stdout.splitlines()[2:] == [
        f"stopped in <module> {line_of('# the pass', 'script.py')} None",
        "x holds [0.0, 2.0]",
        "finished",
    ]
    assert re.search(rf"forward  \S*script.py:{line_of('# the root', 'script.py')}\n", done.stderr)


def test_an_earlier_stop_hides_no_later_one(hook):
    code = (
        "import torch; torch.ones(1).neg().log(); torch.zeros(1).requires_grad_().sqrt().backward()"
    )
    assert python(code, trace="stop=nan", env=hook, warm="torch").stdout.count("stopped in") == 2


def test_pdb_sees_the_state_before_the_op_and_its_ops_leave_no_trace():
    code = "import torch\nx = torch.ones(2)\nx.neg_()\nprint('finished', x.tolist())"
    options = f"stop={index_of('aten::neg_', code)},output=stopped.trace"
    done = python(code, trace=options, input="p (x * 7).tolist()\ncontinue\n", warm="torch")
    assert re.search(
        r"script.py\(3\)<module>\(\)\n-> x.neg_\(\)\n\(Pdb\) \[7.0, 7.0\]", done.stdout
    )
    assert done.stdout.endswith("finished [-1.0, -1.0]\n")
    assert [c["op"] for c in st.load("stopped.trace")] == [c["op"] for c in st.load("run.trace")]


def test_what_the_debugger_raises_ends_the_program_and_0_switches_it_off():
    quits = python(TRAINING, trace="stop=nan", env={"PYTHONBREAKPOINT": "sys.exit"}, warm="torch")
    goes_on = python(TRAINING, trace="stop=nan", env={"PYTHONBREAKPOINT": "0"}, warm="torch")
    assert "finished" not in quits.stdout and goes_on.stdout.endswith("finished\n")


def test_on_an_accelerator_it_stops_at_once(hook):
    done = python_with_late_device("""
        import hook, sys

        sys.breakpointhook = hook.look
        x = torch.tensor([-1.0, 4.0]).to("late")
        with st.simple_trace(stop="nan"):
            x.sqrt()  # the root
            x = None
    """)
    line = line_of("# the root", "script.py")
    assert done.stdout == f"stopped in <module> {line} None\nx holds [-1.0, 4.0]\n"


@long_limit
def test_in_compiled_code(hook):
    done = python_file(
        PROGRAMS / "compiled_fault.py",
        "fault",
        trace="stop=nan",
        warm="compiler",
        env=hook | {"PYTHONPATH": str(Path.cwd())},
    )
    assert done.stdout.count("stopped in") == 1 and done.stdout.endswith("nan\n")


def test_a_cpp_program_raises_sigtrap():
    done = run(CPP_EXAMPLES / "training", trace="stop=nan", check=False)
    assert done.returncode == -signal.SIGTRAP and "NaN was made by aten::log" in done.stderr
