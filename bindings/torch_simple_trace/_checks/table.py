"""Lays out a check's result."""

from collections.abc import Iterable, Sequence

from torch_simple_trace import _native


class PrintsAsTable:
    def __repr__(self) -> str:
        return str(self)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [headings, *([_text(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _text(cell: object) -> str:
    text = f"{cell:.4g}" if isinstance(cell, float) else "-" if cell is None else str(cell)
    return _native.escaped(text.encode(errors="backslashreplace").decode())
