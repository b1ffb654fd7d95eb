"""A stand-in for `python` that has torch imported already, which saves seconds for each script.

The script gets a real process, forked from a server. The tracer is loaded only after that fork, so
it takes the process for one that has never forked. What was settled before the fork stays: output
is unbuffered, and variables that are read at start-up, such as LD_PRELOAD or TORCH_LOGS, have no
effect. At the end Python's exit handlers run, but no destructors do. So a test of how a process
starts, forks, crashes or exits must use the real `python`.
"""

import atexit
import functools
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent

# What each server imports. Optimizers and much of torch.distributed need "compiler" too.
_COMPILER = ["torch._inductor.compile_fx", "torch.distributed.fsdp", "torch.distributed.launcher"]
PRELOADED = {
    "torch": ["torch"],
    "compiler": _COMPILER,
    "models": [*_COMPILER, "transformers.models.gpt2.modeling_gpt2", "timm"],
}

# A server outlives the test that first needs it, so it must not inherit what that test has set.
_ENVIRONMENT = dict(os.environ)


@functools.cache
def warm_python(kind):
    """An executable that takes `SCRIPT` or `-m MODULE`, with PRELOADED[kind] imported."""
    folder = tempfile.TemporaryDirectory(prefix="warm-python-")
    address, launcher = Path(folder.name, "socket"), Path(folder.name, "python")
    server = subprocess.Popen(
        [sys.executable, "-u", HERE / "server.py", address, *PRELOADED[kind]],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        cwd=folder.name,
        env=_ENVIRONMENT,
    )
    atexit.register(_stop, server, folder)
    _wait_until_ready(server)
    client = shlex.join([sys.executable, "-I", "-S", str(HERE / "client.py"), str(address)])
    launcher.write_text(f'#!/bin/sh\nexec {client} "$@"\n')
    launcher.chmod(0o755)
    return launcher


def _wait_until_ready(server):
    said = ""
    for line in server.stdout:
        if line == "ready\n":
            return
        said += line
    raise RuntimeError(f"the warm Python did not start:\n{said}")


def _stop(server, folder):
    server.terminate()
    server.wait()
    folder.cleanup()
