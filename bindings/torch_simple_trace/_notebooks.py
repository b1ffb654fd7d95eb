"""Makes each cell of an IPython notebook report on its own."""

import sys
from typing import Any

from torch_simple_trace import _exceptions, _native


def _before_cell(info: object) -> None:
    _native.start_afresh()


def _after_cell(result: Any) -> None:
    _native.flush()
    if isinstance(error := getattr(result, "error_in_exec", None), Exception):
        _exceptions.note(error, _native.Reach.TASK)


def install() -> None:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is not None:
        shell.events.register("pre_run_cell", _before_cell)
        shell.events.register("post_run_cell", _after_cell)
