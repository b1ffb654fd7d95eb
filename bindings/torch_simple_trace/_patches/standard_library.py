"""Wraps the functions of Python whose effects the tracer could not otherwise detect."""

import atexit
import contextlib
import functools
import multiprocessing.process
import operator
import os
import signal
import sys
import threading
from typing import Any

from torch_simple_trace import _exceptions, _native


def _before_exit(status: int) -> None:
    """Records the exit, so that a forked worker that ends this way does not look like a crash."""
    _native.exit_at_once(operator.index(status) & 0xFF)


def _after_dup2(result: int | None, *args: object, **kwargs: object) -> None:
    """Tells the tracer that standard output or error was redirected on purpose.

    Otherwise it could not tell a redirection from a file that was given descriptor 1 or 2 only
    because that had been closed.
    """
    if result in (1, 2):
        _native.trust_console(result)


def _at_exit() -> None:
    _native.finish()
    # After Ctrl-C, Python kills itself with SIGINT, so no exit handler would see a status.
    if getattr(sys, "last_type", None) is KeyboardInterrupt:
        _native.note_exit(128 + signal.SIGINT)


def _note_failures_of_children() -> None:
    base: Any = multiprocessing.process.BaseProcess
    bootstrap = base._bootstrap

    @functools.wraps(bootstrap)
    def bootstrap_and_note(process: Any, *args: object, **kwargs: object) -> object:
        process.run = functools.partial(_exceptions.run_child, process.run)
        return bootstrap(process, *args, **kwargs)

    base._bootstrap = bootstrap_and_note


def install() -> None:
    _native.wrap(os, "_exit", before=_before_exit)
    _native.wrap(os, "dup2", after=_after_dup2)
    # These skip the exit handlers, and so would look like a crash. They return only if they fail.
    for name in "execv", "execve":
        takes_descriptor = getattr(os, name) in os.supports_fd
        _native.wrap(
            os,
            name,
            before=lambda *args, **kwargs: _native.note_exec(True),
            after=lambda *args, **kwargs: _native.note_exec(False),
        )
        if takes_descriptor:
            os.supports_fd.add(getattr(os, name))
    _native.wrap(sys, "exit", before=_exceptions.before_exit)
    _native.wrap(threading, "excepthook", after=_exceptions.after_failure_of_thread)
    _note_failures_of_children()
    atexit.register(_at_exit)
    # Unlike atexit, this runs before Python waits for other threads, which may never end.
    with contextlib.suppress(RuntimeError):  # Python is already shutting down
        threading._register_atexit(_exceptions.note_uncaught)  # type: ignore[attr-defined]
