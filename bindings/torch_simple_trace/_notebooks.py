"""Makes each cell of an IPython notebook report on its own, and record afresh if it runs again."""

import functools
import os
import sys
from typing import Any

from torch_simple_trace import _exceptions, _native

# For each file, the cells whose blocks have written to it, and the run in which each last did.
_writers: dict[bytes, dict[str, object]] = {}


@functools.cache
def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def _before_cell(info: object) -> None:
    _native.start_afresh()


def _after_cell(result: Any) -> None:
    _native.flush()
    if isinstance(error := getattr(result, "error_in_exec", None), Exception):
        _exceptions.note(error, _native.Reach.TASK)


def before_block(settings: _native.Settings) -> None:
    """Starts the block's file afresh if an earlier run of this cell has written to it."""
    running = _shell().displayhook.exec_result if _shell() is not None and settings.file else None
    if running is None:
        return
    # Only some front ends say which cell it is, so that it is still known after an edit.
    cell = running.info.cell_id or running.info.raw_cell
    cells = _writers.setdefault(os.path.realpath(os.path.expanduser(settings.file)), {})  # noqa: PTH111
    if cells.get(cell, running.info) is not running.info:
        _native.start_file_afresh(settings)
        cells.clear()
    cells[cell] = running.info


def install() -> None:
    if (shell := _shell()) is not None:
        shell.events.register("pre_run_cell", _before_cell)
        shell.events.register("post_run_cell", _after_cell)
