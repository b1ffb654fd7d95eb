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
    _endings,
    _errors,
    _native,
    _notebooks,
    _os_hooks,
)
from torch_simple_trace._children import Items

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
    enable_items(_items(options))


def disable_simple_trace() -> None:
    """Stop tracing."""
    with _switch():
        _native.disable()


def using_simple_trace() -> bool:
    """Whether tracing is on."""
    return _native.enabled()


def simple_trace(**options: OptionValue) -> "contextlib._GeneratorContextManager[None]":
    """Trace inside a `with` block or a decorated function, then restore the previous setting."""
    return guard(_items(options))


@contextlib.contextmanager
def no_trace() -> Iterator[None]:
    """Keep this thread's ops out of the trace, inside a `with` block or a decorated function.

    That includes the backward passes that it starts, on whichever thread they run.
    """
    _native.mute()
    try:
        yield
    finally:
        _native.unmute()


def step(number: int) -> None:
    """Set the step number. This turns off the automatic counting of steps."""
    _native.step(operator.index(number))


def enable_items(items: Items) -> None:
    with _switch():
        _load_tracer()
        _native.enable(items)


def enable_or_report(items: Items) -> None:
    try:
        enable_items(items)
    except (OSError, RuntimeError, ValueError) as error:
        _console.report(f"not tracing: {error}")


def obey_environment() -> None:
    items = _native.options_from_environment()
    if items is not None:
        enable_or_report(items)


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


@contextlib.contextmanager
def guard(items: Items, *, observed: bool = False) -> Iterator[None]:
    """Traces while the block runs. With `observed`, calls go to a check instead of any output."""
    with numbered_guard(items, observed=observed):
        try:
            yield
        except Exception as error:
            _endings.note(error, _native.Reach.BLOCK)
            raise


@contextlib.contextmanager
def numbered_guard(
    items: Items, *, observed: bool = False, collects: bool = False
) -> Iterator[int]:
    """With `collects`, findings are not printed, but wait for `_native.take_collected(number)`."""
    with _switch():
        _load_tracer()
        number = _native.begin_guard(items, observed, collects)
    try:
        yield number
    finally:
        with _switch():
            _native.end_guard(number)


@contextlib.contextmanager
def _switch() -> Iterator[None]:
    """Wraps a change of the tracing state, and afterwards tells the children and `_followers`."""
    with _switching:
        _children.note_if_worker()
        yield
        _children.pass_on(_native.process_wide_options())
        for follow in _followers:
            follow(_native.traces_any_thread())


@functools.cache
def _load_tracer() -> None:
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

    from torch_simple_trace._compiled import graphs
    from torch_simple_trace._torch_internals import inductor, launches, tracing  # noqa: F401

    _followers.extend([tracing.follow_switch, graphs.follow_switch])
    _errors.define_raising_op()
    _debugger.define_ops()
    _os_hooks.install()
    _endings.install()
    _notebooks.install()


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
    _native.check_options(items)
    return items
