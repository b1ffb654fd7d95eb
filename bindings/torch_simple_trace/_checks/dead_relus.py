"""`dead_relu_report`, which finds the units that a ReLU always sets to zero."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch_simple_trace._checks.table import PrintsAsTable, table
from torch_simple_trace._checks.trial import Call, observed, place_of, trial
from torch_simple_trace._native import Fact, op_has


@dataclasses.dataclass(frozen=True)
class DeadUnits:
    module: str | None
    op: str
    line: str | None
    units: int
    dead: list[int]  # the units or channels that were zero for every example

    @property
    def share(self) -> float:
        return len(self.dead) / max(1, self.units)


@dataclasses.dataclass(frozen=True, repr=False)
class DeadReluReport(PrintsAsTable):
    """A row for each use of a ReLU in the forward pass."""

    rows: list[DeadUnits]
    batches: int

    def __str__(self) -> str:
        cells = [
            (row.module, row.op, row.line, row.units, len(row.dead), f"{row.share:.1%}")
            for row in self.rows
        ]
        return table(["module", "op", "line", "units", "dead", "share"], cells)


def dead_relu_report(model: torch.nn.Module, batches: Iterable[object]) -> DeadReluReport:
    """Finds the units or channels of each ReLU that are zero for all the batches, in eval mode."""
    counter = _Counter()
    count = 0
    with trial(model) as plain_model, torch.no_grad():
        plain_model.eval()
        for batch in [batches] if isinstance(batches, torch.Tensor | Mapping) else batches:
            inputs, keywords = _arguments(batch)
            counter.uses.clear()
            with observed(counter.note):
                plain_model(*inputs, **keywords)
            count += 1
    if count == 0:
        raise ValueError("dead_relu_report got no batch: give at least one")
    rows = [
        DeadUnits(module, op, line, units, (~fired).nonzero().flatten().tolist())
        for (module, op, line, units, _), fired in counter.fired.items()
    ]
    return DeadReluReport(rows, count)


def _arguments(batch: object) -> tuple[Sequence[object], Mapping[str, object]]:
    if isinstance(batch, torch.Tensor):
        return [batch], {}
    if isinstance(batch, Mapping):
        return [], batch
    if isinstance(batch, tuple | list) and batch:
        return batch[:1], {}
    raise TypeError(
        "a batch must be a tensor, a tuple or list whose first item is the input, or a dict of "
        f"keywords, not {type(batch).__name__}"
    )


_Place = tuple[str | None, str, str | None, int]


class _Counter:
    def __init__(self) -> None:
        self.fired: dict[tuple[str | None, str, str | None, int, int], torch.Tensor] = {}
        self.uses: collections.Counter[_Place] = collections.Counter()  # in the current batch
        # For each of the most recent layers, this holds the number of dimensions of its result, the
        # axis that holds its units, and the number of units.
        self._layers: collections.deque[tuple[int, int, int]] = collections.deque(maxlen=8)

    def note(self, call: Call, results: Sequence[torch.Tensor]) -> None:
        if not results or results[0].dim() == 0:
            return
        result = results[0]
        convolves = op_has(call["op"], Fact.CONVOLUTION)
        if op_has(call["op"], Fact.UNITS_LAST):
            self._layers.appendleft((result.dim(), result.dim() - 1, result.shape[-1]))
        elif convolves or op_has(call["op"], Fact.CHANNELS_FIRST):
            unbatched = convolves and result.dim() < len(call["inputs"][1]["shape"])
            axis = 0 if unbatched else 1
            self._layers.appendleft((result.dim(), axis, result.shape[axis]))
        elif _is_relu(call):
            by_unit = result.movedim(self._axis_of_units(result), -1)
            fired = by_unit.ne(0).unsqueeze(0).flatten(0, -2).any(0)
            place = call["module"], call["op"], place_of(call), len(fired)
            self.uses[place] += 1
            key = *place, self.uses[place]
            self.fired[key] = fired | self.fired.get(key, fired)

    def _axis_of_units(self, result: torch.Tensor) -> int:
        for dimensions, axis, units in self._layers:
            if dimensions == result.dim() and result.shape[axis] == units:
                return axis
        return 1 if result.dim() > 3 else -1


def _is_relu(call: Call) -> bool:
    if op_has(call["op"], Fact.THRESHOLD):
        return bool(call["inputs"][1:] == [0, 0])
    if op_has(call["op"], Fact.CLAMPS_BELOW):
        return bool(call["inputs"][1] == 0)
    return op_has(call["op"], Fact.RELU)
