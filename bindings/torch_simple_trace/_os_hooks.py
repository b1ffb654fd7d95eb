"""Wraps the functions of `os` whose effects the tracer could not otherwise detect."""

import atexit
import operator
import os
import signal
import sys

from torch_simple_trace import _native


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
    atexit.register(_at_exit)
