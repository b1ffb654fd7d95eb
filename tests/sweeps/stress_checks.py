"""Helpers that the stress tests share."""

import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch_simple_trace as st

X = torch.ones(4)


def check(holds: bool, otherwise: str) -> None:
    if not holds:
        raise RuntimeError(otherwise)


def calls_in(path: str | Path) -> list[dict[str, Any]]:
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # st.load only warns about a damaged block
        return list(st.load(path))


def in_child(work: Callable[[], object]) -> int:
    """Runs `work` in a forked child, and returns the child's pid."""
    if pid := os.fork():
        return pid
    try:
        work()
    except BaseException as error:
        print(f"in a child: {error!r}", file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)


def status_of(pid: int) -> int:
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
