"""Confines a block for one thread to its asyncio task, and to the tasks that it starts."""

import contextvars
import sys

from torch_simple_trace import _native

_own_scopes = contextvars.ContextVar[tuple[int, ...]]("simple_trace_scopes", default=())
_open_scopes: set[int] = set()
_native.set_task_variable(_own_scopes)


def open_scope(guard: int) -> int | None:
    """Returns None outside a task. With 0 for the guard, the scope hides the task's ops."""
    asyncio = sys.modules.get("asyncio")
    if asyncio is None or asyncio._get_running_loop() is None or asyncio.current_task() is None:
        return None
    scope = _native.open_task_scope(guard)
    _open_scopes.add(scope)
    _own_scopes.set((*filter(_open_scopes.__contains__, _own_scopes.get()), scope))
    return scope


def close_scope(scope: int) -> None:
    _open_scopes.discard(scope)
    _native.close_task_scope(scope)
