"""Imports modules once, and then forks a process for the program of each client.

Its argument maps the descriptors of listening sockets to the modules that each adds to those before
it. Each socket gets a server when it is first needed, forked from the server of the one before. All
end when their standard input is closed.
"""

import ast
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


def serve(modules_by_descriptor):
    """Returns only in a new process, with the connection to that process's client."""
    own, later = [], [socket.socket(fileno=descriptor) for descriptor in modules_by_descriptor]
    signal.signal(signal.SIGCHLD, reap)
    while sys.stdin not in (ready := select.select([sys.stdin, *own, *later], [], [])[0]):
        if own and own[0] in ready:
            client, _ = own[0].accept()
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                close(own + later)
                return client
            client.close()
        elif os.fork() == 0:
            close(own)
            own = [later.pop(0)]
            preload(modules_by_descriptor[own[0].fileno()])
        else:
            close(later)
            later = []
    os._exit(0)


def close(listeners):
    for listener in listeners:
        listener.close()


def preload(modules):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # an import may wait for a child of its own
    gc.disable()
    for name in modules:
        importlib.import_module(name)
    assert "torch_simple_trace" not in sys.modules
    gc.freeze()  # or each program would copy the whole heap when it collects garbage
    gc.enable()
    signal.signal(signal.SIGCHLD, reap)


def reap(*_):
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def watch(program, client):
    """Tells the client how its program ended, or kills the program if the client ends first."""

    def pass_on_signals():
        with contextlib.suppress(OSError):
            while number := client.recv(1):
                os.kill(program, ord(number))
            os.kill(program, signal.SIGKILL)

    threading.Thread(target=pass_on_signals, daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(program, 0)[1])
    with contextlib.suppress(OSError):
        client.sendall(b"%d" % status)
    os._exit(0)


def take_the_place_of(client):
    """Returns the client's arguments, in a process with its streams, folder and environment."""
    descriptors = socket.recv_fds(client, 1, 4)[1]
    with client.makefile("rb") as request:
        arguments, environment = marshal.load(request)
    client.sendall(b".")  # until now, a signal's number could have been read with the request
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
        case "-c", code, *rest:
            sys.argv, sys.path[0] = ["-c", *rest], ""
            exec(code, vars(main))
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


def end_with_traceback(*error):
    # torch.distributed's hook calls this one with a buffer for stderr, which it would print later.
    sys.stderr = sys.__stderr__
    sys.__excepthook__(*error)
    end(1)


if __name__ == "__main__":
    given = take_the_place_of(serve(ast.literal_eval(sys.argv[1])))
    obey_environment()
    sys.excepthook = end_with_traceback
    end(status_after_running(given))
