"""A stand-in for `python` that has torch imported already, which saves seconds for each script.

The script gets a real process, forked from a server. The tracer is loaded only after that fork, so
it takes the process for one that has never forked. What was settled before the fork stays: output
is unbuffered, and variables that are read at start-up, such as LD_PRELOAD or TORCH_LOGS, have no
effect. At the end Python's exit handlers run, but no destructors do. So a test of how a process
starts or exits must use the real `python`. The process that a test starts is only a client, which
passes on no signal but SIGINT and SIGTERM. If it is killed, the script dies a moment later.
"""

import atexit
import os
import shlex
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent

# Each kind has these modules and those of the kinds above it. Optimizers and much of
# torch.distributed need "compiler".
PRELOADED = {
    "torch": ["torch", "torch.distributed.launcher"],
    "compiler": ["torch._inductor.compile_fx", "torch.distributed.fsdp"],
    "models": ["transformers.models.gpt2.modeling_gpt2", "timm"],
    "frameworks": ["transformers.trainer", "peft", "lightning"],
}

_FOLDER = "WARM_PYTHON_FOLDER"


def warm_python(kind):
    """An executable that takes `SCRIPT`, `-m MODULE` or `-c CODE`, for a key of PRELOADED."""
    return Path(os.environ[_FOLDER], kind, "python")


def start_server():
    """Serves this process and those that it starts, such as pytest's workers, until it ends."""
    folder = tempfile.TemporaryDirectory(prefix="warm-python-")
    modules_by_descriptor = {
        _listen_in(Path(folder.name, kind)): modules for kind, modules in PRELOADED.items()
    }
    server = subprocess.Popen(
        [sys.executable, "-u", HERE / "server.py", repr(modules_by_descriptor)],
        # A script's streams are pipes too, and Python asks only at start-up whether they can seek.
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        pass_fds=modules_by_descriptor,
        cwd=folder.name,
        start_new_session=True,  # Ctrl-C reaches a program through its client
    )
    for descriptor in modules_by_descriptor:
        os.close(descriptor)
    os.environ[_FOLDER] = folder.name
    atexit.register(_stop, server, folder)


def _listen_in(folder):
    """Makes a socket and the `python` that connects to it, and returns the socket's descriptor."""
    folder.mkdir()
    address, launcher = str(folder / "socket"), folder / "python"
    client = shlex.join([sys.executable, "-I", "-S", str(HERE / "client.py"), address])
    launcher.write_text(f'#!/bin/sh\nexec {client} "$@"\n')
    launcher.chmod(0o755)
    return socket.create_server(address, family=socket.AF_UNIX).detach()


def _stop(server, folder):
    server.stdin.close()
    if said := server.stdout.read():
        print(f"The warm Python's server said:\n{said}", file=sys.stderr)
    server.wait()
    folder.cleanup()
