"""Passes the outputs of modules to a check, in both eager and compiled code."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch_simple_trace import _modules
from torch_simple_trace._probes import firing
from torch_simple_trace._probes.probe import Probe

Receiver = Callable[[str, Any], None]

_receivers: dict[str, Receiver] = {}
_numbers = itertools.count()


class OutputHooks(_modules.Hooks):
    """Calls `receive` with each module's path and its output, or that output's gradients."""

    def __init__(self, modules: _modules.Modules, receive: Receiver, *, gradients: bool) -> None:
        self._name = str(next(_numbers))
        super().__init__(modules, functools.partial(_fire, self._name, gradients))
        _receivers[self._name] = receive

    def remove(self) -> None:
        super().remove()
        _receivers.pop(self._name, None)


def _fire(receiver: str, gradients: bool, path: str, output: object) -> None:
    found = _modules.tensors_in(output)
    if gradients:
        firing.fire(_Gradients, (receiver, path), (), [tensor for _, tensor in found])
    else:
        firing.fire(_Outputs, (receiver, path), (_plain(output),))


def _plain(value: object) -> object:
    """Converts to plain tuples, lists and dicts, with None for anything but a tensor or number."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        items = [_plain(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if hasattr(value, "__dataclass_fields__"):
        return {name: _plain(getattr(value, name)) for name in value.__dataclass_fields__}
    return value if isinstance(value, (torch.Tensor, int, float)) else None


class _ForCheck(Probe):
    def __init__(self, receiver: str, path: str) -> None:
        super().__init__(None)
        self.key = receiver, path
        self.name = f"the check of {path}"
        self._receiver, self._path = receiver, path

    def hand_over(self, value: object) -> None:
        if receive := _receivers.get(self._receiver):
            receive(self._path, value)


class _Outputs(_ForCheck):
    def forward(self, *values: Any) -> None:
        self.hand_over(*values)


class _Gradients(_ForCheck):
    def backward(self, position: int, gradient: torch.Tensor | None, partial: bool) -> None:
        if gradient is not None:
            self.hand_over(gradient)
