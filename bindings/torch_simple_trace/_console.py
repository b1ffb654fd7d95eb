"""Keeps the tracer's console output in order with the program's own `print`."""

import atexit
import functools
import io
import sys
from typing import TextIO

from torch_simple_trace import _native


def _stream(number: int) -> TextIO | None:
    return sys.stdout if number == 1 else sys.stderr


def prints_to_descriptor(number: int) -> bool:
    """Whether `print` writes to that descriptor. In a notebook, for example, it does not."""
    stream, first = _stream(number), sys.__stdout__ if number == 1 else sys.__stderr__
    if stream is None:
        return first is not None  # None if the descriptor was closed at startup
    try:
        # A notebook's stream has a descriptor too, but that leads to the server's terminal.
        if isinstance(stream, io.TextIOWrapper) and stream.fileno() == number:
            stream.reconfigure(line_buffering=True)
            if stream is not first:
                _native.trust_console(number)
            return True
    except (OSError, ValueError):
        pass
    return False


def write(number: int, text: bytes) -> bool:
    stream = _stream(number)
    if stream is not None:
        stream.write(text.decode(errors="backslashreplace"))
    return stream is not None


def report(message: str) -> None:
    """Prints one of the tracer's own messages on stderr."""
    _native.report(message.encode(errors="backslashreplace"))


@functools.lru_cache(maxsize=1000)
def _report_once(message: str) -> None:
    report(message)


def report_loss(message: str, *, lasts: bool) -> None:
    """The tracer misses something: in the running trace, or if it `lasts` in all later ones too."""
    encoded = message.encode(errors="backslashreplace")
    if lasts:
        _native.lose_in_process(encoded)
    else:
        _report_once(message)
        _native.lose_in_active_sessions(encoded)


atexit.register(_native.stop_using_interpreter)
