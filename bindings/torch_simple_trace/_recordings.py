"""Reads recordings from Python."""

import json
import os
import warnings
from collections.abc import Iterator
from typing import Any

from torch_simple_trace import _native
from torch_simple_trace._tables import Table


def load(path: str | os.PathLike[str]) -> Iterator[dict[str, Any]]:
    """Yields a recording's calls in order, as the dictionaries that `simple-trace export` writes.

    Given a folder, it reads the newest run there, with all its ranks and workers.

    It raises ValueError if the file is not a recording, and warns if it is truncated or damaged.
    """
    return _calls(_native.Calls(_existing(path)))


def table(*paths: str | os.PathLike[str]) -> Table:
    """The calls of these recordings as an Arrow table, for pandas, Polars, DuckDB or pyarrow.

    It has a row for each call, with the dtype, shape and statistics of the call's first result. A
    folder stands for its newest run. It raises ValueError if a file is not a recording.
    """
    if not paths:
        raise TypeError("table() needs a recording, or a folder of them")
    recordings: list[bytes] = []
    for path in paths:
        found, notes = _native.recordings_at(_existing(path), is_whole_job=len(paths) == 1)
        recordings += found
        for note in notes:
            warnings.warn(os.fsdecode(note), stacklevel=2)
    # They are read later, perhaps from another folder. One that is named twice is read once.
    return Table(list(dict.fromkeys(os.path.abspath(one) for one in recordings)))  # noqa: PTH100


def _existing(path: str | os.PathLike[str]) -> bytes:
    path = os.path.expanduser(path)  # noqa: PTH111  (Path's raises for a name such as ~a.trace)
    os.stat(path)  # noqa: PTH116  (for the usual FileNotFoundError)
    return os.fsencode(path)


def _calls(calls: _native.Calls) -> Iterator[dict[str, Any]]:
    while (text := calls.next_json()) is not None:
        yield json.loads(text)
    for warning in calls.warnings():
        warnings.warn(os.fsdecode(warning), stacklevel=2)
