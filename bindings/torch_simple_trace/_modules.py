"""Finds a model's modules, and the tensors in what they return."""

import dataclasses
import difflib
import fnmatch
from collections.abc import Callable, Mapping, Sequence

import torch
from torch_simple_trace._torch_internals import probing

Modules = dict[str, torch.nn.Module]


def by_path(model: torch.nn.Module) -> Modules:
    """Maps paths to modules. As in the trace, each path starts with the model's class name."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    model = probing.uncompiled(model)
    return dict(model.named_modules(prefix=type(model).__name__))


def matching(model: torch.nn.Module, globs: Sequence[str]) -> Modules:
    """The modules that match any of the globs.

    A glob is tried as a full path, then as a path below the model, and then as the end of a path.
    """
    modules = by_path(model)
    chosen: set[str] = set()
    for glob in map(str.strip, globs):
        root = next(iter(modules))
        for pattern in glob, f"{root}.{glob}", f"*.{glob}":
            if found := [path for path in modules if fnmatch.fnmatchcase(path, pattern)]:
                chosen.update(found)
                break
        else:
            names = [path.partition(".")[2] or path for path in modules]
            nearest = difflib.get_close_matches(glob, names, n=3, cutoff=0)
            raise ValueError(f"no module matches {glob!r}; the nearest are {', '.join(nearest)}")
    return {path: module for path, module in modules.items() if path in chosen}


def tensors_in(value: object, place: str = "") -> list[tuple[str, torch.Tensor]]:
    """Finds the tensors in a nested value, each with its subscripts, such as `[0][logits]`."""
    if isinstance(value, torch.Tensor):
        return [(place, value)]
    items: list[tuple[object, object]] = []
    if isinstance(value, Mapping):
        items = list(value.items())
    elif isinstance(value, (tuple, list)):
        items = list(enumerate(value))
    elif hasattr(value, "__dataclass_fields__"):
        items = [(name, getattr(value, name)) for name in value.__dataclass_fields__]
    return [found for key, item in items for found in tensors_in(item, f"{place}[{key}]")]


@dataclasses.dataclass(frozen=True)
class _Hook:
    path: str
    receive: Callable[[str, object], None]

    def __call__(self, module: torch.nn.Module, inputs: object, output: object) -> None:
        self.receive(self.path, output)


class Hooks:
    """Calls `receive(path, output)` after each of the modules, until `remove()`."""

    def __init__(self, modules: Modules, receive: Callable[[str, object], None]) -> None:
        self._handles: list[torch.utils.hooks.RemovableHandle] = []
        try:
            for path, module in modules.items():
                self._handles.append(module.register_forward_hook(_Hook(path, receive)))
        except BaseException:
            self.remove()
            raise
        probing.forget_compiled_code()

    def remove(self) -> None:
        if self._handles:
            probing.forget_compiled_code()
        while self._handles:
            self._handles.pop().remove()

    def __enter__(self) -> "Hooks":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()
