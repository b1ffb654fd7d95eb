"""Wraps the functions of `os` whose effects the tracer could not otherwise detect."""

import atexit
import functools
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from torch_simple_trace import _native

_real_exit = os._exit
_real_dup2 = os.dup2


def _exit(status: int) -> NoReturn:
    """Records the exit, so that a forked worker that ends this way does not look like a crash."""
    if isinstance(status, int):
        _native.exit_at_once(status & 0xFF)
    _real_exit(status)


def dup2(fd: int, fd2: int, inheritable: bool = True) -> int:
    """Tells the tracer that standard output or error was redirected on purpose.

    Otherwise it could not tell a redirection from a file that was given descriptor 1 or 2 only
    because that had been closed.
    """
    result = _real_dup2(fd, fd2, inheritable)
    if result in (1, 2):
        _native.trust_console(result)
    return result


def _noting_exec(real: Callable[..., NoReturn]) -> Callable[..., NoReturn]:
    """Wraps an exec function, which skips the exit handlers and so would look like a crash."""

    @functools.wraps(real)
    def hook(*args: object, **kwargs: object) -> NoReturn:
        _native.note_exec(True)
        try:
            real(*args, **kwargs)
        finally:
            _native.note_exec(False)

    if real in os.supports_fd:
        os.supports_fd.add(hook)
    return hook


def _at_exit() -> None:
    _native.finish()
    # After Ctrl-C, Python kills itself with SIGINT, so no exit handler would see a status.
    if getattr(sys, "last_type", None) is KeyboardInterrupt:
        _native.note_exit(128 + signal.SIGINT)


def install() -> None:
    global _real_exit, _real_dup2
    _real_exit, _real_dup2 = os._exit, os.dup2
    for hook in _exit, dup2, _noting_exec(os.execv), _noting_exec(os.execve):
        hook.__module__ = "os"  # so that it pickles as the original does
        setattr(os, hook.__name__, hook)
    atexit.register(_at_exit)
