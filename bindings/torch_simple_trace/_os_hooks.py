"""Follows the things that a program does which leave the tracer no other sign."""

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
    """Forked workers end with this. Without it they could not be told from ones that crashed."""
    if isinstance(status, int):
        _native.exit_at_once(status & 0xFF)
    _real_exit(status)


def dup2(fd: int, fd2: int, inheritable: bool = True) -> int:
    """A redirection looks just like a file that took the number of a closed standard output."""
    result = _real_dup2(fd, fd2, inheritable)
    if result in (1, 2):
        _native.trust_console(result)
    return result


def _noting_exec(real: Callable[..., NoReturn]) -> Callable[..., NoReturn]:
    """A process that becomes another program runs no exit handler, yet has not crashed."""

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
    # After Ctrl-C, Python ends by the signal, so no exit handler learns a status.
    if getattr(sys, "last_type", None) is KeyboardInterrupt:
        _native.note_exit(128 + signal.SIGINT)


def install() -> None:
    global _real_exit, _real_dup2
    _real_exit, _real_dup2 = os._exit, os.dup2
    for hook in _exit, dup2, _noting_exec(os.execv), _noting_exec(os.execve):
        hook.__module__ = "os"  # so that it pickles as the original does
        setattr(os, hook.__name__, hook)
    atexit.register(_at_exit)
