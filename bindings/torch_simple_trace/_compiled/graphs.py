"""Wraps the kernels of a generated module while tracing is on, without changing its code."""

import dataclasses
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch_simple_trace import _native
from torch_simple_trace._compiled import fused_lines, generated_code


@dataclasses.dataclass(frozen=True)
class Generated:
    file: str
    source: str
    fx_graph: str  # as printed, with its source lines
    is_backward: bool
    namespaces: list[dict[str, Any]]  # the globals of each module that was loaded from `source`


@dataclasses.dataclass(frozen=True)
class _Site:
    """One line of the generated code that calls a kernel. Several may call the same kernel."""

    op: _native.OutsideOp
    # The positions of the arguments to trace. One that is both read and written is listed twice.
    shown: list[int]


class _Kernel:
    def __init__(self, kernel: Any, by_line: dict[int, _Site]) -> None:
        self.kernel = kernel
        self._by_line = by_line
        self._by_offset: dict[tuple[int, int], _Site | None] = {}  # cached, as f_lineno is slow

    def __call__(self, *args: object) -> object:
        return self._launch(self.kernel, args, None)

    def run(self, *args: object, **kwargs: object) -> object:
        """Generated code calls this method to launch a Triton kernel."""
        return self._launch(self.kernel.run, args, kwargs)

    def __getattr__(self, name: str) -> object:
        return getattr(self.kernel, name)

    def _launch(
        self,
        work: Callable[..., object],
        args: tuple[object, ...],
        kwargs: dict[str, object] | None,
    ) -> object:
        caller = sys._getframe(2)
        offset = caller.f_code.co_firstlineno, caller.f_lasti
        if offset not in self._by_offset:
            self._by_offset[offset] = self._by_line.get(caller.f_lineno)
        site = self._by_offset[offset]
        if site is None:
            return work(*args, **(kwargs or {}))
        return site.op.run([args[position] for position in site.shown], work, args, kwargs)


class _Graph:
    def __init__(self, generated: Generated) -> None:
        direction = "backward" if generated.is_backward else "forward"
        name = f"inductor::{direction}.{Path(generated.file).name}"
        extras = {"source": generated.file}
        self.op = _native.OutsideOp(name, "Inductor", _native.GRAPH, [], extras, None)
        self.namespaces = generated.namespaces
        self.sites: dict[str, dict[int, _Site]] = {}
        self.is_wrapped = False
        code = generated_code.read(generated.source)
        for call, fused in zip(code.kernels, fused_lines.of(code, generated.fx_graph), strict=True):
            self.sites.setdefault(call.name, {})[call.line] = _site(call, fused)

    def set_wrapped(self, wanted: bool) -> None:
        self.is_wrapped = wanted
        for namespace in self.namespaces:
            for name in self.sites.keys() & namespace.keys():
                found = namespace[name]
                kernel = found.kernel if isinstance(found, _Kernel) else found
                namespace[name] = _Kernel(kernel, self.sites[name]) if wanted else kernel


_graphs: dict[int, _Graph | None] = {}
_tracing = False


def follow_switch(tracing: bool) -> None:
    global _tracing
    _tracing = tracing
    for graph in [] if tracing else list(_graphs.values()):
        if graph is not None and graph.is_wrapped:
            graph.set_wrapped(False)


def traced(compiled: object, describe: Callable[[Any], Generated]) -> _native.OutsideOp | None:
    """Returns the op that represents a compiled graph in the trace, or None if it is not traced."""
    if not _tracing:
        return None
    if id(compiled) not in _graphs:
        _graphs[id(compiled)] = None  # so that a failure is not repeated
        weakref.finalize(compiled, _graphs.pop, id(compiled), None)
        _graphs[id(compiled)] = _Graph(describe(compiled))
    graph = _graphs[id(compiled)]
    if graph is not None and not graph.is_wrapped:
        graph.set_wrapped(True)
    return graph.op if graph is not None else None


def _site(call: generated_code.KernelCall, fused: fused_lines.Fused) -> _Site:
    shown: list[int] = []
    arguments: list[tuple[str, bool]] = []
    for position, argument in enumerate(call.arguments):
        for written in [False] * argument.read + [True] * argument.written:
            shown.append(position)
            arguments.append((argument.name, written))
    extras: dict[str, str | float | list[str]] = {
        "ops": fused.ops,
        "lines": [f"{line.file}:{line.number}" for line in fused.lines],
    }
    if fused.infinity is not None:
        extras["constant"] = fused.infinity
    first = fused.lines[0] if fused.lines and not fused.lines[0].in_torch else None
    place = (first.file, first.number, not first.in_package) if first else None
    name = f"inductor::{call.name}"
    return _Site(
        _native.OutsideOp(name, call.kind, _native.KERNEL, arguments, extras, place), shown
    )
