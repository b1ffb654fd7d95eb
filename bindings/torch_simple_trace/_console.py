"""Keeps the tracer's console output in order with the program's own `print`."""

import atexit
import functools
import io
import sys
from typing import TextIO

from torch_simple_trace import _native


def _stream(number: int) -> TextIO | None:
    return sys.stdout if number == 1 else sys.stderr


def descriptor(number: int) -> int:
    """`number` if prints go to that descriptor, or -1 if they go elsewhere, as in a notebook."""
    stream = _stream(number)
    if stream is None:
        return number
    try:
        # A notebook's stream has a descriptor too, but that leads to the server's terminal.
        if isinstance(stream, io.TextIOWrapper) and stream.fileno() == number:
            stream.reconfigure(line_buffering=True)
            return number
    except (OSError, ValueError):
        pass
    return -1


def write(number: int, text: bytes) -> None:
    stream = _stream(number)
    if stream is not None:
        stream.write(text.decode(errors="backslashreplace"))


def report(message: str) -> None:
    """Say something on stderr, as the tracer."""
    _native.report(message.encode(errors="backslashreplace"))


@functools.cache
def report_once(message: str) -> None:
    report(message)


atexit.register(_native.stop_using_interpreter)
