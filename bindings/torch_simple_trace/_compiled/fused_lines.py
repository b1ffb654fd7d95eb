"""Works out which ops and source lines were fused into each kernel.

Inductor records this only under an option that changes the generated code, so it is inferred here.
Inductor numbers its buffers in the order of the graph. The library ops therefore split the graph's
nodes and the buffers into matching segments, and a kernel belongs to the segments whose buffers it
writes.
"""

import bisect
import dataclasses
import functools
import linecache
import re
import sys
from pathlib import Path
from types import ModuleType

import torch
from torch_simple_trace._compiled.generated_code import Code

_COMMENT = re.compile(r"\s*#(?:.*?File: (.*):(\d+) in \S+, code: (.*))?")
_STATEMENT = re.compile(r'\s*(\w+)(?:: "[^"]*")? = (?:torch\.ops\.(?:aten|prims)\.(\w+))?([^;]*)')
_INFINITY = re.compile(r"(?<![\w.])-?inf\b")
_VIEWS = re.compile(r"alias|as_strided|expand|permute|reshape|select|slice|split.*|.*squeeze|view")
# The ops that turn ordinary numbers into NaN or Inf.
_RISKY = re.compile(r"log.*|sqrt|div|reciprocal|exp.*|acosh?|asin|atanh|erfinv|fmod|remainder")


@dataclasses.dataclass(frozen=True)
class Line:
    file: str
    number: int

    @property
    def in_torch(self) -> bool:
        return self.file.startswith(f"{Path(torch.__file__).parent}/")

    @property
    def in_package(self) -> bool:
        return "/site-packages/" in self.file or "/dist-packages/" in self.file


@dataclasses.dataclass
class Fused:
    ops: list[str]
    lines: list[Line]  # the likeliest to make a NaN first
    infinity: float | None = None  # an infinite constant in one of the ops, as in a mask


@dataclasses.dataclass
class _Node:
    op: str  # empty unless it is an aten op
    text: str
    line: Line | None
    inputs: list["_Node"]
    segment: int = 0
    is_library_op: bool = False
    needed_in: int | None = None  # the first segment whose library op depends on it


def of(code: Code, fx_graph: str) -> list[Fused]:
    """Returns the ops and source lines of each kernel call in `code`, in the same order."""
    nodes = _read_graph(fx_graph)
    borders = _cut_into_segments(nodes, code.library_ops)
    in_graph = {node.op for node in nodes}
    fused = [Fused(_ops_named_in(call.name, in_graph), []) for call in code.kernels]
    by_segment: list[list[Fused]] = [[] for _ in range(len(borders) + 1)]
    for call, kernel in zip(code.kernels, fused, strict=True):
        for segment in {bisect.bisect(borders, buffer) for buffer in call.buffers}:
            by_segment[segment].append(kernel)

    for node in sorted(nodes, key=lambda node: not _RISKY.fullmatch(node.op)):
        if not node.op or node.is_library_op or _VIEWS.fullmatch(node.op):
            continue
        # Inductor delays a cheap op until its result is needed, and may compute it more than once.
        last = len(borders) if node.needed_in is None else node.needed_in
        reachable = [kernels for kernels in by_segment[node.segment : last + 1] if kernels]
        naming = ([kernel for kernel in kernels if node.op in kernel.ops] for kernels in reachable)
        for kernel in next(filter(None, naming), reachable[0] if reachable else []):
            if node.line is not None and node.line not in kernel.lines:
                kernel.lines.append(node.line)
            if infinity := _INFINITY.search(node.text):
                kernel.infinity = float(infinity[0])
    for kernel in fused:
        kernel.lines.sort(key=lambda line: (line.in_torch, line.in_package))
    return fused


def _read_graph(text: str) -> list[_Node]:
    nodes: list[_Node] = []
    by_name: dict[str, _Node] = {}
    line = None
    current_line = functools.cache(_current_line)
    for row in text.splitlines():
        if comment := _COMMENT.match(row):
            line = current_line(comment[1], int(comment[2]), comment[3]) if comment[1] else None
        elif statement := _STATEMENT.match(row):
            name, op, rest = statement.groups("")
            inputs = [by_name[word] for word in re.findall(r"\b\w+", rest) if word in by_name]
            nodes.append(_Node(op, rest, line, inputs))
            by_name[name] = nodes[-1]
    return nodes


def _current_line(file: str, number: int, code: str) -> Line:
    """Finds a line by its text, as a cached graph has the lines of the program that compiled it."""
    for candidate in _files_in_place_of(file):
        lines = enumerate(linecache.getlines(candidate), 1)
        if same := [n for n, text in lines if code and text.strip() == code]:
            return Line(candidate, min(same, key=lambda n: abs(n - number)))
    return Line(file, number)


def _files_in_place_of(file: str) -> list[str]:
    modules = {
        name: module for name, module in sys.modules.copy().items() if type(module) is ModuleType
    }
    loaded = {name: vars(module).get("__file__") or "" for name, module in modules.items()}
    if file in loaded.values() or Line(file, 0).in_package:
        return [file]
    same_name = [path for path in loaded.values() if path.endswith(f"/{Path(file).name}")]
    return [*same_name, loaded.get("__main__", ""), file]


def _cut_into_segments(nodes: list[_Node], library_ops: dict[int, str]) -> list[int]:
    """Returns the numbers of the buffers at which segments end."""
    borders: list[int] = []
    start = 0
    for buffer, op in sorted(library_ops.items()):
        found = next((i for i in range(start, len(nodes)) if nodes[i].op == op), None)
        if found is not None:
            nodes[found].is_library_op = True
            borders.append(buffer)
            start = found + 1
    segment = 0
    for node in nodes:
        node.segment = segment
        segment += node.is_library_op
    for node in reversed(nodes):
        needed_in = node.segment if node.is_library_op else node.needed_in
        for source in node.inputs if needed_in is not None else []:
            source.needed_in = min(n for n in (needed_in, source.needed_in) if n is not None)
    return borders


def _ops_named_in(kernel: str, in_graph: set[str]) -> list[str]:
    """`cpp_fused_add_native_layer_norm_3` names `add` and `native_layer_norm`."""
    words = kernel.partition("fused_")[2].split("_")[:-1]
    ops: list[str] = []
    while words:
        names = ("_".join(words[:count]) for count in range(len(words), 0, -1))
        op = next((name for name in names if _is_aten_op(name)), words[0])
        # `log_sigmoid` could mean one op, or `log` and `sigmoid`. The graph tells us which.
        if op not in in_graph and in_graph.issuperset(op.split("_")):
            op = words[0]
        ops += [op] * bool(op)
        del words[: op.count("_") + 1]
    return ops


def _is_aten_op(name: str) -> bool:
    # In `add__softmax` the second underscore belongs to the second op.
    return not name.endswith("_") and hasattr(getattr(torch.ops.aten, name, None), "overloads")
