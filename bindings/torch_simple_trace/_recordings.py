"""Reads recordings from Python."""

import json
import os
import warnings
from collections.abc import Iterator
from typing import Any

from torch_simple_trace import _native


def load(path: str | os.PathLike[str]) -> Iterator[dict[str, Any]]:
    """Yields a recording's calls in order, as the dictionaries that `simple-trace export` writes.

    Given a folder, it reads the newest run there, with all its ranks and workers.

    It raises ValueError if the file is not a recording, and warns if it is truncated or damaged.
    """
    path = os.path.expanduser(path)  # noqa: PTH111  (Path's raises for a name such as ~a.trace)
    os.stat(path)  # noqa: PTH116  (for the usual FileNotFoundError)
    return _calls(_native.Calls(os.fsencode(path)))


def _calls(calls: _native.Calls) -> Iterator[dict[str, Any]]:
    while (text := calls.next_json()) is not None:
        yield json.loads(text)
    for warning in calls.warnings():
        warnings.warn(os.fsdecode(warning), stacklevel=2)
