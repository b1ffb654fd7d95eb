"""Continues tracing in the child processes that `multiprocessing` starts without a plain fork."""

import multiprocessing
import os
from collections.abc import Callable

from torch_simple_trace import _native

Items = list[tuple[str, bytes]]
Sessions = list[tuple[Items, bytes]]  # the options and the spool of each, outermost first
_KEY = "simple_trace"


class _Inheritance:
    """Enables tracing in the process that unpickles it."""

    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions

    def __reduce__(self) -> tuple[Callable[[Sessions, int], "_Inheritance"], tuple[Sessions, int]]:
        return _inherit, (self._sessions, _native.mailbox_address())


def _inherit(sessions: Sessions, mailbox: int) -> _Inheritance:
    from torch_simple_trace import _switches

    _native.join_mailbox(mailbox)
    _switches.continue_in_child(sessions)
    return _Inheritance(sessions)


def pass_on(sessions: Sessions) -> None:
    """Make processes that `multiprocessing` spawns from now on trace as these sessions do."""
    # A new Process copies this private dictionary, and "spawn" and "forkserver" pickle the copy. An
    # environment variable is not used, because it would also make unrelated subprocesses print a
    # trace, and the program may be parsing their output.
    inherited = vars(multiprocessing.current_process()).get("_config", {})
    if sessions:
        inherited[_KEY] = _Inheritance(sessions)
    else:
        inherited.pop(_KEY, None)
    pass_on_owners()


def pass_on_owners() -> None:
    """Copies SIMPLE_TRACE_OWNERS into os.environ, which does not see variables that C++ sets."""
    name, owners = _native.owners_variable()
    if owners:
        # Assigning to os.environ directly would call setenv(), which leaks every value.
        vars(os.environ).get("_data", os.environb)[name] = owners


def note_if_worker() -> None:
    # A spawned process imports the main module before it knows its parent. During that time,
    # `_inheriting` is the only sign that it is a worker.
    starting = getattr(multiprocessing.current_process(), "_inheriting", False)
    if starting or multiprocessing.parent_process() is not None:
        _native.note_is_worker()
