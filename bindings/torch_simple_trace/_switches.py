"""Turns tracing on and off."""

import contextlib
import functools
import importlib.util
import operator
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from torch_simple_trace import (
    _children,
    _console,
    _debugger,
    _errors,
    _exceptions,
    _native,
    _notebooks,
    _tasks,
)
from torch_simple_trace._blocks import Block
from torch_simple_trace._children import Items
from torch_simple_trace._recordings import Recording

_Scalar: TypeAlias = bool | int | str | os.PathLike[str]
OptionValue: TypeAlias = _Scalar | Iterable[_Scalar] | None

_followers: list[Callable[[bool], None]] = []  # each is told whether tracing is on
_switching = threading.RLock()
os.register_at_fork(
    before=_switching.acquire, after_in_parent=_switching.release, after_in_child=_switching.release
)


def enable_simple_trace(**options: OptionValue) -> None:
    """Trace the whole process from now on, with these options in place of any earlier ones.

    Raises ValueError for a bad option or an unwritable path. `SIMPLE_TRACE=help` lists the options.
    """
    _enable(_native.Settings(_items(options)))


def disable_simple_trace() -> None:
    """Stop tracing."""
    with _switch():
        _native.disable()


def using_simple_trace() -> bool:
    """Whether tracing is on."""
    return _native.enabled()


def simple_trace(**options: OptionValue) -> "TracedBlock":
    """Trace inside a `with` block or a decorated function, then restore the previous setting.

    The rules of an outer block, such as `check`, stay on. `with … as trace` gives the block's
    recording, if `output` names one.
    """
    return TracedBlock(_items(options))


def no_trace() -> Block:
    """Keep this thread's ops out of the trace, inside a `with` block or a decorated function.

    That includes the backward passes that it starts, on whichever thread they run. In an asyncio
    task, it hides only the ops of that task and of those that it starts.
    """
    return _NoTrace()


def step(number: int) -> None:
    """Set the step number. This turns off the automatic counting of steps."""
    _native.step(operator.index(number))


def _enable(settings: _native.Settings) -> None:
    with _switch():
        _load_tracer()
        _native.enable(settings)


def continue_in_child(sessions: _children.Sessions) -> None:
    outermost, *inner = (
        _native.Settings(items, spool=spool, is_inherited=True) for items, spool in sessions
    )
    try:
        _enable(outermost)
        for settings in inner:
            with _switch():
                _native.begin_guard(settings)
    except (OSError, RuntimeError, ValueError) as error:
        _console.report(f"not tracing: {error}")


def obey_environment() -> None:
    """A mistake in the options ends the program, and a failure of the tracer does not."""
    items = None
    try:
        if (items := _native.options_from_environment()) is not None:
            _enable(_native.Settings(items))
    except ValueError as mistake:
        _console.report(f"SIMPLE_TRACE: {mistake}")
        # torch would blame any other exception on its own loading of backends.
        raise SystemExit(_native.STATUS_OF_BAD_OPTION) from None
    except (OSError, RuntimeError) as failure:
        _console.report(f"not tracing: {failure}")
        _native.note_untraced_run(_native.Settings(items or []))


def meet_torch() -> bool:
    """Imports torch if it is installed, and adds the switches to `torch.xpu`, as IPEX did."""
    if importlib.util.find_spec("torch") is None:
        return False
    import torch

    for switch in enable_simple_trace, disable_simple_trace, using_simple_trace, simple_trace:
        if not hasattr(torch.xpu, switch.__name__):
            setattr(torch.xpu, switch.__name__, switch)
    obey_environment()
    return True


class Guard(Block):
    """See `_native.Settings` for the arguments."""

    number = 0
    _scope: int | None = None

    def __init__(
        self,
        items: Items,
        *,
        observed: bool = False,
        is_exclusive: bool = False,
        spool: bytes = b"",
    ) -> None:
        self._settings = _native.Settings(
            items, observed=observed, is_exclusive=is_exclusive, spool=spool
        )

    def _begin(self) -> None:
        with _switch():
            _load_tracer()
            self.number = _native.begin_guard(self._settings)
        self._join_task()

    def _pause(self) -> None:
        self._leave_task()
        with _switch():
            _native.pause_guard(self.number)

    def _resume(self) -> None:
        with _switch():
            _native.resume_guard(self.number)
        self._join_task()

    def _end(self, error: BaseException | None) -> None:
        try:
            if isinstance(error, Exception):
                _exceptions.note(error, _native.Reach.BLOCK, self.number)
        finally:
            self._leave_task()
            with _switch():
                _native.end_guard(self.number)

    def _join_task(self) -> None:
        self._scope = _tasks.open_scope(self.number) if self._settings.this_thread else None

    def _leave_task(self) -> None:
        if self._scope is not None:
            _tasks.close_scope(self._scope)


class TracedBlock(Guard):
    """What `simple_trace()` returns."""

    def _begin(self) -> None:
        _notebooks.before_block(self._settings)
        super()._begin()

    def __enter__(self) -> Recording:
        super().__enter__()
        return Recording(_native.recording_of(self.number))


class _NoTrace(Block):
    _scope: int | None = None

    def _begin(self) -> None:
        self._scope = _tasks.open_scope(0)
        if self._scope is None:
            _native.mute(by_user=True)

    def _end(self, error: BaseException | None = None) -> None:
        if self._scope is None:
            _native.unmute(by_user=True)
        else:
            _tasks.close_scope(self._scope)

    _pause, _resume = _end, _begin


@contextlib.contextmanager
def _switch() -> Iterator[None]:
    """Wraps a change of the tracing state, and afterwards tells the children and `_followers`."""
    with _switching:
        _children.note_if_worker()
        yield
        _children.pass_on(_native.process_wide_sessions(), continue_in_child)
        for follow in _followers:
            follow(_native.traces_any_thread())


@functools.cache
def _load_tracer() -> object:
    """Returns the library of the ops through which C++ calls Python, so that the cache keeps it."""
    import ctypes

    from torch_simple_trace import _build

    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        raise RuntimeError(
            "tracing needs Python's global lock: run without PYTHON_GIL=0 or -X gil=0"
        )
    path = _build.library()
    try:
        ctypes.CDLL(str(path))
    except OSError as error:
        raise RuntimeError(
            f"the compiled tracer does not fit this system: delete {path.parent} to rebuild it"
        ) from error

    import torch
    from torch_simple_trace._compiled import graphs
    from torch_simple_trace._patches import (  # noqa: F401
        device_graphs,
        inductor,
        launches,
        standard_library,
        torch_core,
    )
    from torch_simple_trace._torch_internals import stack  # noqa: F401

    _followers.extend([torch_core.follow_switch, graphs.follow_switch])
    ops = torch.library.Library("simple_trace", "FRAGMENT")
    for kernel, signature in [
        (_errors.raise_finding, "(int[] report, str finding) -> ()"),
        (_debugger.open_debugger, "() -> bool"),
        (_debugger.raise_from_debugger, "() -> ()"),
    ]:
        ops.define(kernel.__name__ + signature)
        ops.impl(kernel.__name__, kernel, "CompositeExplicitAutograd")
    standard_library.install()
    _notebooks.install()
    return ops


def _items(options: dict[str, OptionValue]) -> Items:
    """Converts keywords to the text form of SIMPLE_TRACE, so that one parser can check both."""
    items: Items = []
    for name, given in options.items():
        if given is None:
            continue
        several = isinstance(given, Iterable) and not isinstance(given, str | bytes)
        for value in given if several else [given]:  # type: ignore[union-attr]
            text = value if isinstance(value, bytes | os.PathLike) else str(value)
            items.append((name, os.fsencode(text)))
    return items
