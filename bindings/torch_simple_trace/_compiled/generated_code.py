"""Reads the calls in the Python code that Inductor generates for a graph."""

import ast
import dataclasses
import re

_CPP_KERNEL = re.compile(
    r"^(\w+) = async_compile\.cpp_pybinding\(.*?\bkernel\((.*?)\)", re.DOTALL | re.MULTILINE
)
_TRITON_KERNEL = re.compile(r"^def (triton_\w+)\((.*)\):", re.MULTILINE)
_LIBRARY_OP = re.compile(r"(?:extern_kernels|aten|torch\.ops\.\w+)\.(?:bias_)?(\w+)")


@dataclasses.dataclass(frozen=True)
class Argument:
    name: str
    read: bool
    written: bool


@dataclasses.dataclass(frozen=True)
class KernelCall:
    name: str
    kind: str
    line: int
    arguments: list[Argument]
    buffers: list[int]  # the numbers of those that it writes, which follow the order of the graph


@dataclasses.dataclass
class Code:
    kernels: list[KernelCall]
    library_ops: dict[int, str]  # by the number of the buffer that holds the result


def read(source: str) -> Code:
    reader = _Reader(source)
    reader.visit(ast.parse(source))
    return reader.code


def _variable(node: ast.expr) -> str:
    """The variable that an expression such as `reinterpret_tensor(buf1, ...)` is a view of."""
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "reinterpret_tensor":
        return _variable(node.args[0])
    return node.id if isinstance(node, ast.Name) else ""


def _numbers(variables: list[str]) -> list[int]:
    return [int(name[3:]) for name in variables if re.fullmatch(r"buf\d+", name)]


class _Reader(ast.NodeVisitor):
    def __init__(self, source: str) -> None:
        self.code = Code([], {})
        self._parameters: dict[str, list[tuple[str, bool]]] = {}  # each name, and if it is written
        for name, text in _CPP_KERNEL.findall(source):
            self._parameters[name] = [
                (part.split()[-1], "*" in part and "const" not in part.split())
                for part in text.split(",")
                if part.strip()
            ]
        for name, text in _TRITON_KERNEL.findall(source):
            names = [part.split(":")[0].strip() for part in text.split(",")]
            self._parameters[name] = [(each, "out_ptr" in each) for each in names]
        self._unwritten: set[str] = set()  # buffers that nothing has written under their own name
        self._fresh: set[str] = set()  # those of them whose memory is newly allocated

    def visit_Assign(self, node: ast.Assign) -> None:
        target, value = _variable(node.targets[0]), node.value
        if viewed := _variable(value):
            self._unwritten.add(target)
            if viewed in self._fresh:
                self._fresh.add(target)
        elif isinstance(value, ast.Call) and ast.unparse(value.func).startswith("empty_strided"):
            self._unwritten.add(target)
            self._fresh.add(target)
        elif isinstance(value, ast.Call):
            self._note_library_op(value, target)

    def visit_Call(self, node: ast.Call) -> None:
        name, _, method = ast.unparse(node.func).partition(".")
        launches = method == "run" and any(keyword.arg == "stream" for keyword in node.keywords)
        if launches or name in self._parameters:
            self._note_kernel(node, name, "InductorTriton" if launches else "InductorCpp")
        for keyword in node.keywords:
            if keyword.arg == "out":
                self._note_library_op(node, _variable(keyword.value))

    def _note_library_op(self, call: ast.Call, result: str) -> None:
        self._note_written([result])
        if op := _LIBRARY_OP.match(ast.unparse(call.func)):
            self.code.library_ops.update(dict.fromkeys(_numbers([result]), op[1]))

    def _note_kernel(self, call: ast.Call, name: str, kind: str) -> None:
        # A Triton kernel that the user wrote may change any of its arguments.
        parameters = self._parameters.get(name, [("in_out_ptr", True)] * len(call.args))
        arguments: list[Argument] = []
        results: list[str] = []
        for (parameter, written), given in zip(parameters, call.args, strict=False):
            variable = _variable(given)
            # A buffer that only lends its memory is no input, whatever it holds.
            empty = self._fresh if parameter.startswith("in_out") else self._unwritten
            arguments.append(Argument(parameter, not written or variable not in empty, written))
            results += [variable] * written
        self._note_written(results)
        self.code.kernels.append(KernelCall(name, kind, call.lineno, arguments, _numbers(results)))

    def _note_written(self, variables: list[str]) -> None:
        self._unwritten.difference_update(variables)
        self._fresh.difference_update(variables)
