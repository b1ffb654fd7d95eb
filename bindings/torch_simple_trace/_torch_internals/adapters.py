"""Patches a module of torch only once it is imported, as importing Dynamo alone takes a second."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch_simple_trace import _console
from torch_simple_trace._after_import import after_import

# Modules are typed as Any, because their private contents may change in any release.
Adapter = Callable[[Any], None]


def adapts(module: str, *, otherwise: str) -> Callable[[Adapter], Adapter]:
    def register(adapter: Adapter) -> Adapter:
        after_import(module, functools.partial(_apply, adapter, otherwise))
        return adapter

    return register


def _apply(adapter: Adapter, otherwise: str, module: Any) -> None:
    try:
        adapter(module)
    except (AttributeError, TypeError) as error:
        report_difference(error, otherwise, lasts=True)


def replace(owner: Any, name: str, wrapper: Callable[..., object]) -> None:
    """Installs a wrapper, and tells Dynamo to skip it as it skips torch's and Triton's own code."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(wrapper.__code__, frames._FrameExecStrategy(skip, skip))
    setattr(owner, name, functools.wraps(getattr(owner, name))(wrapper))


def report_difference(error: Exception, otherwise: str, *, lasts: bool) -> None:
    _console.report_loss(
        f"torch {torch.__version__} differs from those known ({error}), so {otherwise}; "
        "upgrade torch-simple-trace",
        lasts=lasts,
    )
