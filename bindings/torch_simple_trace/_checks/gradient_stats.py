"""`grad_stats`, which collects statistics of the gradients of modules and parameters."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator

import torch
from torch_simple_trace import _modules
from torch_simple_trace._blocks import own_ops
from torch_simple_trace._checks.outputs import OutputHooks
from torch_simple_trace._checks.table import PrintsAsTable, table
from torch_simple_trace._probes.probe import wide_values
from torch_simple_trace._torch_internals import probing


@dataclasses.dataclass
class GradientRow:
    """Statistics over every element of every gradient received. `std` is the sample deviation."""

    module: str
    of: str  # "output", or the name of a parameter
    count: int = 0
    mean: float = 0.0
    std: float = 0.0
    norm: float = 0.0


@dataclasses.dataclass(frozen=True, repr=False)
class GradStats(PrintsAsTable):
    """A row for each module's output and each of its parameters that got a gradient."""

    rows: list[GradientRow]

    def __str__(self) -> str:
        cells = [(row.module, row.of, row.mean, row.std, row.norm) for row in self.rows]
        return table(["module", "gradient of", "mean", "std", "norm"], cells)


@contextlib.contextmanager
def grad_stats(model: torch.nn.Module, *globs: str) -> Iterator[GradStats]:
    """Gathers statistics from the forward and backward passes that run inside the block."""
    modules = _modules.matching(model, globs or ["*"])
    order = {path: position for position, path in enumerate(modules)}
    stats = GradStats([])
    rows: dict[tuple[str, str], GradientRow] = {}

    def note(path: str, gradient: torch.Tensor | None, of: str = "output") -> None:
        if gradient is None:
            return
        if (path, of) not in rows:
            rows[path, of] = GradientRow(path, of)
            stats.rows[:] = sorted(rows.values(), key=lambda row: (order[row.module], row.of))
        with own_ops(), torch.no_grad():
            _add(rows[path, of], probing.local_part(gradient))

    with contextlib.ExitStack() as hooks:
        hooks.enter_context(OutputHooks(modules, note, gradients=True))
        for path, module in modules.items():
            for name, parameter in module.named_parameters(recurse=False):
                if parameter.requires_grad:
                    hooks.enter_context(
                        parameter.register_hook(functools.partial(note, path, of=name))
                    )
        yield stats


def _add(row: GradientRow, gradient: torch.Tensor) -> None:
    values = wide_values(gradient.to_dense())
    if values.numel() == 0:
        return
    variance, mean = (moment.item() for moment in torch.var_mean(values, correction=0))
    count, shift = row.count + values.numel(), mean - row.mean
    deviations = row.std * row.std * max(0, row.count - 1) + variance * values.numel()
    deviations += shift * shift * row.count * values.numel() / count
    row.mean += shift * values.numel() / count
    row.std = math.sqrt(deviations / max(1, count - 1))
    row.norm = math.hypot(row.norm, torch.linalg.vector_norm(values).item())
    row.count = count
