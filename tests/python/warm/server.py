"""Imports modules once, and then forks a process for the program of each client.

Usage: server.py SOCKET MODULES. It ends when its standard input is closed.
"""

import atexit
import contextlib
import gc
import importlib
import marshal
import os
import runpy
import select
import signal
import socket
import sys
import threading
import types
from pathlib import Path


def serve(address):
    """Returns only in a new process, with the connection to that process's client."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        signal.signal(signal.SIGCHLD, reap)
        print("ready")
        while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
            client, _ = listener.accept()
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return client
            client.close()
    os._exit(0)


def reap(*_):
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def watch(program, client):
    """Tells the client how its program ended, or kills the program if the client ends first."""

    def kill_when_abandoned():
        with contextlib.suppress(OSError):
            client.recv(1)
            os.kill(program, signal.SIGKILL)

    threading.Thread(target=kill_when_abandoned, daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(program, 0)[1])
    with contextlib.suppress(OSError):
        client.sendall(b"%d" % status)
    os._exit(0)


def take_the_place_of(client):
    """Returns the client's arguments, in a process with its streams, folder and environment."""
    descriptors = socket.recv_fds(client, 1, 4)[1]
    with client.makefile("rb") as request:
        arguments, environment = marshal.load(request)
    if program := os.fork():
        watch(program, client)
    client.close()
    for number in 0, 1, 2:
        os.dup2(descriptors[number], number)
    os.fchdir(descriptors[3])
    for descriptor in descriptors:
        os.close(descriptor)
    os.environ.clear()
    os.environ.update(environment)
    return arguments


def obey_environment():
    """Repeats the parts of start-up and of `import torch` that the tests steer by variables."""
    import torch

    sys.path[1:1] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    if threads := os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(threads))
    torch._import_device_backends()  # this runs the entry point that obeys SIMPLE_TRACE


def run(arguments):
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if arguments[0] == "-u":  # torchrun adds it, and the server is unbuffered already
        del arguments[0]
    match arguments:
        case "-m", module, *rest:
            sys.argv, sys.path[0] = ["-m", *rest], str(Path.cwd())
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case script, *rest:
            path = Path(script).absolute()
            sys.argv, sys.path[0], main.__file__ = [script, *rest], str(path.parent), str(path)
            exec(compile(path.read_bytes(), path, "exec"), vars(main))


def status_after_running(arguments):
    try:
        run(arguments)
    except SystemExit as request:
        if isinstance(request.code, int | None):
            return request.code or 0
        print(request.code, file=sys.stderr)
        return 1
    return 0


def end(status):
    """Ends as Python does, but without taking torch apart, which would take a second."""
    threading._shutdown()
    atexit._run_exitfuncs()
    os._exit(status)


if __name__ == "__main__":
    gc.disable()
    for name in sys.argv[2:]:
        importlib.import_module(name)
    assert "torch_simple_trace" not in sys.modules
    gc.freeze()  # or each program would copy the whole heap when it collects garbage
    gc.enable()
    given = take_the_place_of(serve(sys.argv[1]))
    obey_environment()
    sys.excepthook = lambda *error: (sys.__excepthook__(*error), end(1))
    end(status_after_running(given))
