"""Continues tracing in the child processes that `multiprocessing` starts without a plain fork."""

import dataclasses
import multiprocessing
import os
from collections.abc import Callable

from torch_simple_trace import _native

Items = list[tuple[str, bytes]]
Sessions = list[tuple[Items, bytes]]  # the options and the spool of each, outermost first
Enable = Callable[[Sessions], None]  # it is pickled by its name, and called in the child
_KEY = "simple_trace"


@dataclasses.dataclass(frozen=True)
class _Inheritance:
    """Enables tracing in the process that unpickles it."""

    sessions: Sessions
    enable: Enable

    def __reduce__(self) -> tuple[object, ...]:
        return _inherit, (self.sessions, self.enable, _native.mailbox_address())


def _inherit(sessions: Sessions, enable: Enable, mailbox: int) -> _Inheritance:
    _native.join_mailbox(mailbox)
    enable(sessions)
    return _Inheritance(sessions, enable)


def pass_on(sessions: Sessions, enable: Enable) -> None:
    """Make processes that `multiprocessing` spawns from now on trace as these sessions do."""
    # A new Process copies this private dictionary, and "spawn" and "forkserver" pickle the copy. An
    # environment variable is not used, because it would also make unrelated subprocesses print a
    # trace, and the program may be parsing their output.
    inherited = vars(multiprocessing.current_process()).get("_config", {})
    if sessions:
        inherited[_KEY] = _Inheritance(sessions, enable)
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
