"""Reads recordings from Python."""

import dataclasses
import html
import json
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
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


@dataclasses.dataclass(frozen=True, repr=False)
class CheckResult:
    """What `simple-trace check --json` says about a recording. It prints as the report."""

    findings: list[dict[str, Any]]
    incomplete: str | None
    not_checked: list[dict[str, str]]
    report: str

    def __repr__(self) -> str:
        return self.report.rstrip("\n")


class Recording:
    """What `with simple_trace(output="run.trace")` gives. A notebook shows it as its page."""

    # The page is saved with the notebook, so it is smaller than that of `simple-trace report`.
    _MOST_CALLS_SHOWN = 50_000

    def __init__(self, destination: _native.Destination | None) -> None:
        self._destination = destination

    @property
    def path(self) -> Path:
        """The file that this process wrote. In a distributed job its name has the rank."""
        if self._destination is None:
            raise ValueError('this block made no recording: give it output="run.trace"')
        return Path(os.fsdecode(self._destination.written_path()))

    def check(self) -> CheckResult:
        """Runs the rules of `simple-trace check`."""
        found = json.loads(_native.check_recording(_existing(self.path)))
        return CheckResult(*(found[field.name] for field in dataclasses.fields(CheckResult)))

    def table(self) -> Table:
        """The calls, as `st.table` gives them."""
        return table(self.path)

    def __repr__(self) -> str:
        return f"<recording {str(self.path)!r}>" if self._destination else "<no recording>"

    def _repr_html_(self) -> str | None:
        if self._destination is None or not self.path.exists():
            return None
        page = _native.page_of(_existing(self.path), self._MOST_CALLS_SHOWN)
        # A frame keeps the page's styles and the notebook's apart.
        return (
            '<iframe sandbox="allow-scripts" style="width: 100%; height: 720px; border: 0" '
            f"""srcdoc='{html.escape(page, quote=False).replace("'", "&#39;")}'></iframe>"""
        )


def _existing(path: str | os.PathLike[str]) -> bytes:
    path = os.path.expanduser(path)  # noqa: PTH111  (Path's raises for a name such as ~a.trace)
    os.stat(path)  # noqa: PTH116  (for the usual FileNotFoundError)
    return os.fsencode(path)


def _calls(calls: _native.Calls) -> Iterator[dict[str, Any]]:
    while (text := calls.next_json()) is not None:
        yield json.loads(text)
    for warning in calls.warnings():
        warnings.warn(os.fsdecode(warning), stacklevel=2)
