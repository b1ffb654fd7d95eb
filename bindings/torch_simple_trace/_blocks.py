"""`with` blocks that also work as decorators, and cover the body of any kind of function."""

import abc
import contextlib
import copy
import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from types import TracebackType
from typing import Any, TypeVar, cast

from torch_simple_trace import _native

_Function = TypeVar("_Function", bound=Callable[..., Any])
_AnyFunction = Callable[..., Any]


@contextlib.contextmanager
def own_ops() -> Iterator[None]:
    """Hides ops that the package runs for itself, which a verdict need not mention."""
    _native.mute(by_user=False)
    try:
        yield
    finally:
        _native.unmute(by_user=False)


class Block(abc.ABC):
    """A generator's block is paused between its items, so the caller's code stays outside it."""

    _is_open = False

    @abc.abstractmethod
    def _begin(self) -> None: ...
    @abc.abstractmethod
    def _pause(self) -> None: ...
    @abc.abstractmethod
    def _resume(self) -> None: ...
    @abc.abstractmethod
    def _end(self, error: BaseException | None) -> None: ...

    def __enter__(self) -> object:
        if self._is_open:
            raise RuntimeError("this block is open already: make a new one for each `with`")
        self._begin()
        self._is_open = True
        return None

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._is_open = False
        self._end(error)

    def __call__(self, function: _Function) -> _Function:
        cover = next((one for is_kind, _, one in _KINDS if is_kind(function)), _cover_function)
        return cast(_Function, functools.wraps(function)(cover(copy.copy(self), function)))


def _cover_function(template: Block, function: _AnyFunction) -> _AnyFunction:
    def covered(*args: object, **kwargs: object) -> object:
        with copy.copy(template):
            result = function(*args, **kwargs)
        # Another decorator may have hidden what kind of function it is.
        for _, is_kind, cover in _KINDS:
            if is_kind(result):
                return cover(template, lambda: result)()
        return result

    return covered


def _cover_coroutine(template: Block, function: _AnyFunction) -> _AnyFunction:
    async def covered(*args: object, **kwargs: object) -> object:
        with copy.copy(template):
            return await function(*args, **kwargs)

    return covered


# These two pop what they pass on, because a variable would keep a tensor or an error alive.
def _cover_generator(template: Block, function: _AnyFunction) -> _AnyFunction:
    def covered(*args: object, **kwargs: object) -> Generator[object, object, object]:
        block = copy.copy(template)
        with block:
            body = function(*args, **kwargs)
            resume, passing = body.send, list[object]([None])
            while True:
                try:
                    passing.append(resume(passing.pop()))
                except StopIteration as stop:
                    return stop.value
                block._pause()
                try:
                    resume, passing = body.send, [(yield passing.pop())]
                except BaseException as error:
                    resume, passing = body.throw, [error]
                block._resume()

    return covered


def _cover_async_generator(template: Block, function: _AnyFunction) -> _AnyFunction:
    async def covered(*args: object, **kwargs: object) -> AsyncGenerator[object, object]:
        block = copy.copy(template)
        with block:
            body = function(*args, **kwargs)
            resume, passing = body.asend, list[object]([None])
            while True:
                try:
                    passing.append(await resume(passing.pop()))
                except StopAsyncIteration:
                    return
                block._pause()
                try:
                    resume, passing = body.asend, [(yield passing.pop())]
                except BaseException as error:
                    resume, passing = body.athrow, [error]
                block._resume()

    return covered


def _is_new_generator(result: object) -> bool:
    return inspect.isgenerator(result) and inspect.getgeneratorstate(result) == inspect.GEN_CREATED


_Test = Callable[[object], bool]
_KINDS: list[tuple[_Test, _Test, Callable[[Block, _AnyFunction], _AnyFunction]]] = [
    (inspect.iscoroutinefunction, inspect.iscoroutine, _cover_coroutine),
    (inspect.isgeneratorfunction, _is_new_generator, _cover_generator),
    (inspect.isasyncgenfunction, inspect.isasyncgen, _cover_async_generator),
]
