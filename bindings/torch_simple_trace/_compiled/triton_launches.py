"""Describes the launches of hand-written Triton kernels in eager code."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Mapping
from typing import Any

import torch
from torch_simple_trace import _native
from torch_simple_trace._compiled import pointer_uses


def describe(
    kernel: Any, args: tuple[object, ...], kwargs: Mapping[str, object]
) -> tuple[_native.OutsideOp, list[object]]:
    """Returns the op that represents a launch in the trace, and the arguments to trace."""
    given = dict(zip(kernel.arg_names, args, strict=False))
    given |= {name: kwargs[name] for name in kernel.arg_names if name in kwargs}
    # A tensor descriptor, or a tensor that Triton reinterprets, holds the tensor as its base.
    values = {name: getattr(value, "base", value) for name, value in given.items()}
    tensors = tuple(name for name, value in values.items() if isinstance(value, torch.Tensor))
    switches = tuple((name, value) for name, value in values.items() if isinstance(value, bool))
    numbers = tuple(name for name, value in values.items() if isinstance(value, int | float))
    op, shown = _op(kernel.fn, getattr(kernel, "src", None), tensors, switches, numbers)
    return op, [values[name] for name in shown]


@functools.lru_cache(maxsize=4096)
def _op(
    function: Any,
    source: str | None,
    tensors: tuple[str, ...],
    switches: tuple[tuple[str, bool], ...],
    numbers: tuple[str, ...],
) -> tuple[_native.OutsideOp, list[str]]:
    uses = pointer_uses.of(_parsed(function, source), tensors, dict(switches))
    arguments = [(name, False) for name in tensors if name in uses.loaded | uses.escaped]
    arguments += [(name, True) for name in tensors if name in uses.stored | uses.escaped]
    arguments += [(name, False) for name in numbers]
    extras = {"source": f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}"}
    name = f"triton::{function.__name__}"
    op = _native.OutsideOp(name, "Triton", _native.KERNEL, arguments, extras, None)
    return op, [name for name, _ in arguments]


def _parsed(function: Any, source: str | None) -> pointer_uses.Function:
    """Parses a kernel. `source` is None only under Triton's interpreter, which does not keep it."""
    definition = ast.parse(source or textwrap.dedent(inspect.getsource(function))).body[0]
    assert isinstance(definition, ast.FunctionDef)
    scope = function.__globals__ | inspect.getclosurevars(function).nonlocals

    def find(dotted: str) -> pointer_uses.Function | None:
        first, *rest = dotted.split(".")
        found = scope.get(first)
        for name in rest:
            found = getattr(found, name, None)
        if found is None or not hasattr(found, "arg_names"):
            return None
        return _parsed(found.fn, getattr(found, "src", None))

    return pointer_uses.Function(definition, find)
