"""What the package wraps behaves as the original does, and users' text stays text."""

import contextlib
import json
import re
from pathlib import Path

import pytest
import torch
import torch_simple_trace as st
from harness import command, python, python_file


def test_wrapped_functions_behave_as_the_originals():
    done = python("""
        import gc, inspect, json, os, pickle, sys, threading, traceback, weakref
        import torch, torch_simple_trace as st

        def outcome(probe):
            try:
                return repr(probe())
            except BaseException as error:
                return repr(error), len(traceback.extract_tb(error.__traceback__))

        def fail(tensor):
            try:
                1 / 0
            except ZeroDivisionError:
                sys.exit(2)

        def observe():
            class App:
                leave, redirect = sys.exit, os.dup2
            functions = sys.exit, os._exit, os.dup2, os.execv, os.execve, threading.excepthook
            seen = [
                (inspect.isbuiltin(one), one.__doc__, pickle.loads(pickle.dumps(one)) is one)
                for one in functions
            ]
            tensor = torch.ones(3)
            seen += map(outcome, [
                lambda: App().leave(3), lambda: App().redirect(1, 77), lambda: sys.exit(1, 2),
                lambda: sys.exit(status=1), lambda: os._exit("1"), lambda: os.dup2(fd=1, fd2=78),
                lambda: os.dup2(-1, 79), lambda: os.execv("/nowhere", ["x"]),
                lambda: os.execve in os.supports_fd, lambda: inspect.signature(os.dup2),
                lambda: fail(tensor),
            ])
            reference, tensor = weakref.ref(tensor), None
            gc.collect()
            return [*seen, reference() is None]

        untraced = observe()
        with st.simple_trace(check=True, output="run.trace"):
            print(json.dumps([untraced, observe()]))
    """)
    untraced, traced = json.loads(done.stdout)
    assert traced == untraced and untraced[-1]


CONTROLS = "\x1b[2J\x07\x7f\x9b2J\u202e\u2066\u2028"
RAW = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


@pytest.mark.quick
def test_no_control_code_reaches_the_terminal(capfd):
    layer = type(f"Layer{CONTROLS}é", (torch.nn.Module,), {"forward": lambda self, x: x.log()})()
    texts = [str(st.trace_shapes(layer, torch.ones(1)))]
    for options in {"dump": "dumps", "memory": True, "output": "run.trace"}, {"where": True}:
        with contextlib.suppress(RuntimeError), st.simple_trace(hashes=True, **options):
            with torch.profiler.record_function(CONTROLS):
                layer(-torch.ones(1)).item()
            torch._assert_async(torch.tensor(False), CONTROLS)
    texts += capfd.readouterr()
    for script in Path("dumps").glob("*/replay.py"):
        texts.append(python_file(script, warm="torch", check=False).stdout)
    path = Path(f"{CONTROLS}.trace")
    path.write_bytes(Path("run.trace").read_bytes()[:-1])
    for words in (
        "show --shapes --where", "summary --by module", "ops", "ops --json", "export", "check",
        "check --json", "nan --all", "memory --all", "export --format perfetto", "diff run.trace",
    ):  # fmt: skip
        done = command(*words.split(), path, check=False)
        texts += done.stdout, done.stderr
    assert not [text for text in texts if RAW.search(text)]
    assert sum("\\u202e" in text for text in texts) > 15 and "é" in texts[0]
    exported = map(json.loads, command("export", "run.trace").stdout.splitlines())
    assert CONTROLS in {call["label"] for call in exported}
