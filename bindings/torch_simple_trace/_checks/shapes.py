"""`trace_shapes`, which lists the shapes in a model's forward pass."""

import dataclasses
from typing import Any

import torch
from torch_simple_trace._checks.table import PrintsAsTable, table
from torch_simple_trace._checks.trial import Call, observed, place_of, trial

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class OpShapes:
    module: str | None
    op: str
    inputs: list[Shape]
    outputs: list[Shape]
    line: str | None
    error: str | None  # if the op raised


@dataclasses.dataclass(frozen=True, repr=False)
class ShapeTrace(PrintsAsTable):
    """A row for each op that the model called, in order."""

    rows: list[OpShapes]

    def __str__(self) -> str:
        def text(shapes: list[Shape]) -> str:
            return " ".join(map(str, shapes))

        cells = [
            (
                row.module,
                row.op,
                text(row.inputs),
                "raised" if row.error else text(row.outputs),
                row.line,
            )
            for row in self.rows
        ]
        return table(["module", "op", "inputs", "outputs", "line"], cells)


def trace_shapes(model: torch.nn.Module, /, *inputs: object, **keywords: object) -> ShapeTrace:
    """Returns each op's input and output shapes. If the model raises, prints the rows so far."""
    trace = ShapeTrace([])

    def note(call: Call, results: object) -> None:
        shapes = _shapes(call["inputs"]), _shapes(call["outputs"])
        trace.rows.append(
            OpShapes(call["module"], call["op"], *shapes, place_of(call), call["error"])
        )

    with trial(model) as plain_model:
        try:
            with observed(note):
                plain_model(*inputs, **keywords)
        except Exception:
            print(trace)
            raise
    return trace


def _shapes(value: Any) -> list[Shape]:
    if isinstance(value, dict):
        return [tuple(value["shape"])]
    return [shape for item in value for shape in _shapes(item)] if isinstance(value, list) else []
