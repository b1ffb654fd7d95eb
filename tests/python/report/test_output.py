"""Where the text goes, and what happens when it cannot."""

import contextlib
import io
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch_simple_trace as st
from harness import CPP_BUILD, messages, names, parse, python, run

CPP_PROGRAM = CPP_BUILD / "tests/cpp/unaware_program"
PYTHON_PROGRAM = (
    "import sys, torch; [torch.ones(2) for _ in range(5000)]; print('finished', file=sys.stderr)"
)


def test_lines_keep_their_order_with_print():
    done = python("import torch; print('a'); torch.empty(1); print('b')", trace="1")
    assert [line[0] for line in done.stdout.splitlines()] == list("a[[b")


@pytest.mark.quick
def test_a_stream_with_no_file_behind_it_gets_the_lines():
    class Notebook(io.StringIO):
        def fileno(self):
            return 1

    with contextlib.redirect_stdout(Notebook()) as cell, st.simple_trace():
        torch.empty(1)
    assert names(parse(cell.getvalue(), filtered=True)) == ["aten::empty.memory_format"]


def test_a_crash_leaves_the_culprit_last():
    done = python(
        """
        import os, signal, torch
        library = torch.library.Library("test", "DEF")
        library.define("crash(Tensor x) -> ()")
        library.impl("crash", lambda x: os.kill(os.getpid(), signal.SIGKILL), "CPU")
        torch.ops.test.crash(torch.ones(1))
        """,
        trace="output=stderr",
        check=False,
        warm="torch",
    )
    assert done.returncode == -signal.SIGKILL
    assert "Call into OP: test::crash -> CPU" in done.stderr.splitlines()[-1]


@pytest.mark.quick
@pytest.mark.parametrize("no_color", ["", "1"])
def test_colour_on_a_terminal_unless_refused(no_color):
    reader, terminal = pty.openpty()
    environment = os.environ | {"SIMPLE_TRACE": "1", "NO_COLOR": no_color}
    subprocess.run([CPP_PROGRAM], stdout=terminal, env=environment, check=True)
    assert (b"\033[" in os.read(reader, 4096)) == (not no_color)


@pytest.mark.parametrize("program", [[CPP_PROGRAM, "5000"], [sys.executable, "-c", PYTHON_PROGRAM]])
def test_a_closed_pipe_ends_only_the_tracing(program):
    done = run("bash", "-o", "pipefail", "-c", '"$@" | head -1', "-", *program, trace="1")
    assert done.stderr == (
        "simple-trace: tracing stopped: cannot write to stdout: Broken pipe\nfinished\n"
    )


def test_a_full_disk_ends_only_the_tracing():
    done = run(CPP_PROGRAM, "100", trace="output=/dev/full")
    assert len(messages(done)) == 1 and "No space left" in done.stderr
    done = run("bash", "-c", f'ulimit -f 4; "{CPP_PROGRAM}" 1000', trace="output=t.txt")
    assert len(messages(done)) == 1 and done.stderr.endswith("File too large\nfinished\n")


@pytest.mark.quick
def test_an_earlier_file_survives_and_odd_names_work():
    path = Path("Läufe 追跡/Run 1.txt")
    path.parent.mkdir()
    earlier = "[1.1] Call into OP: aten::earlier -> CPU (#0)\n"
    path.write_text(earlier)
    run(CPP_PROGRAM, trace=f"output={path}")
    assert Path(f"{path}.old").read_text() == earlier
    assert parse(path.read_text())


@pytest.mark.quick
def test_a_process_without_ops_leaves_no_file():
    with st.simple_trace(output="t.txt"):
        pass
    assert list(Path().iterdir()) == []


@pytest.mark.quick
def test_an_unrelated_process_leaves_a_living_ones_file_alone():
    with st.simple_trace(output="t.txt"):
        torch.ones(1)
        run(CPP_PROGRAM, trace="output=t.txt", env={"SIMPLE_TRACE_OWNERS": ""})
    assert {call.pid for call in parse(Path("t.txt").read_text())} == {os.getpid()}
    assert len(list(Path().glob("t.[0-9]*.txt"))) == 1
