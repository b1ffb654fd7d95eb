"""`capture`, which keeps copies of the outputs of modules."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch_simple_trace import _modules
from torch_simple_trace._checks.outputs import OutputHooks
from torch_simple_trace._checks.table import PrintsAsTable, table
from torch_simple_trace._probes import templates
from torch_simple_trace._probes.probe import norm_text


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Activations(PrintsAsTable, Mapping[str, Any]):
    """Maps a module's name, as `named_modules` gives it, to a copy of its newest output."""

    calls: dict[str, list[Any]]  # every output, in order
    model: str  # the model's class name, which is accepted as a prefix of any name

    def __getitem__(self, name: str) -> Any:
        if name not in self.calls and name.partition(".")[0] == self.model:
            name = name.partition(".")[2]
        return self.calls[name][-1]

    def __iter__(self) -> Iterator[str]:
        return iter(self.calls)

    def __len__(self) -> int:
        return len(self.calls)

    def __str__(self) -> str:
        cells = [
            ((name or self.model) + place, len(outputs), tuple(tensor.shape), norm_text(tensor))
            for name, outputs in self.calls.items()
            for place, tensor in _modules.tensors_in(outputs[-1])
        ]
        return table(["module", "calls", "shape", "norm"], cells)


@contextlib.contextmanager
def capture(model: torch.nn.Module, *globs: str) -> Iterator[Activations]:
    """Keeps copies of the outputs of the modules that match any glob, or of all modules."""
    modules = _modules.matching(model, globs or ["*"])
    activations = Activations({}, next(iter(modules)).partition(".")[0])

    def keep(path: str, output: object) -> None:
        copy = templates.with_tensors(output, torch.clone)
        activations.calls.setdefault(path.partition(".")[2], []).append(copy)

    with OutputHooks(modules, keep, gradients=False):
        yield activations
