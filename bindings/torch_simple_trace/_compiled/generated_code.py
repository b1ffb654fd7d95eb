"""Reads the calls in the Python code that Inductor generates for a graph."""

import ast
import dataclasses
import re

from torch_simple_trace._compiled import pointer_uses

_CPP_KERNEL = re.compile(
    r"^(\w+) = async_compile\.cpp_pybinding\(.*?\bkernel\((.*?)\)", re.DOTALL | re.MULTILINE
)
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
    buffers: list[int]  # the numbers of the buffers that it writes, assigned in graph order


@dataclasses.dataclass
class Code:
    kernels: list[KernelCall]
    library_ops: dict[int, str]  # by the number of the buffer that holds the result


@dataclasses.dataclass(frozen=True)
class _Parameter:
    name: str
    written: bool
    loaded: bool


def read(source: str) -> Code:
    module = ast.parse(source)
    reader = _Reader(source, _functions(module))
    reader.visit(module)
    return reader.code


def _variable(node: ast.expr) -> str:
    """The variable that an expression such as `reinterpret_tensor(buf1, ...)` is a view of."""
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "reinterpret_tensor":
        return _variable(node.args[0])
    return node.id if isinstance(node, ast.Name) else ""


def _numbers(variables: list[str]) -> list[int]:
    return [int(name[3:]) for name in variables if re.fullmatch(r"buf\d+", name)]


def _entry(dictionary: ast.expr | None, key: str) -> ast.expr | None:
    """Looks up one key in the syntax tree. The dict contains calls, so it cannot be evaluated."""
    if not isinstance(dictionary, ast.Dict):
        return None
    pairs = zip(dictionary.keys, dictionary.values, strict=True)
    return next((v for k, v in pairs if isinstance(k, ast.Constant) and k.value == key), None)


def _functions(module: ast.Module) -> dict[str, ast.FunctionDef]:
    return {node.name: node for node in module.body if isinstance(node, ast.FunctionDef)}


def _triton_parameters(name: str, functions: dict[str, ast.FunctionDef]) -> list[_Parameter] | None:
    """Returns the kernel's parameters, or None for a hand-written kernel.

    The launch of a hand-written kernel omits some arguments, so they cannot be matched to
    parameters.

    The metadata says which parameters are pointers, and which are changed in place. It does not
    list the plain outputs, so those come from the kernel's stores.
    """
    heuristics = next(iter(functions[name].decorator_list), None) if name in functions else None
    if not isinstance(heuristics, ast.Call) or "user_autotune" in ast.unparse(heuristics.func):
        return None
    metadata = {keyword.arg: keyword.value for keyword in heuristics.keywords}
    signature = ast.literal_eval(_entry(metadata.get("triton_meta"), "signature") or "{}")
    mutated = ast.literal_eval(_entry(metadata.get("inductor_meta"), "mutated_arg_names") or "[]")
    if not signature:
        return None

    def find(called: str) -> pointer_uses.Function | None:
        return pointer_uses.Function(functions[called], find) if called in functions else None

    pointers = [each for each, kind in signature.items() if kind.startswith(("*", "tensordesc"))]
    uses = pointer_uses.of(pointer_uses.Function(functions[name], find), pointers, {})
    written = uses.stored.union(mutated)
    names = [parameter.arg for parameter in functions[name].args.args]
    return [_Parameter(each, each in written, each in uses.loaded) for each in names]


class _Reader(ast.NodeVisitor):
    def __init__(self, source: str, functions: dict[str, ast.FunctionDef]) -> None:
        self.code = Code([], {})
        self._functions = functions
        self._parameters: dict[str, list[_Parameter] | None] = {}
        for name, text in _CPP_KERNEL.findall(source):
            declared = [part.split() for part in text.split(",") if part.strip()]
            written = ["*" in "".join(words) and "const" not in words for words in declared]
            self._parameters[name] = [
                _Parameter(words[-1], writes, not writes or words[-1].startswith("in_out"))
                for words, writes in zip(declared, written, strict=True)
            ]
        self._unwritten: set[str] = set()  # buffers not yet written under their current name
        self._fresh: set[str] = set()  # the unwritten buffers whose memory is newly allocated

    def visit_FunctionDef(self, node: ast.FunctionDef) -> None:
        """Newer versions of torch define Triton kernels as code, and older ones in strings."""
        if not any(ast.unparse(each).startswith("triton") for each in node.decorator_list):
            self.generic_visit(node)
        elif parameters := _triton_parameters(node.name, self._functions):
            self._parameters[node.name] = parameters

    def visit_Assign(self, node: ast.Assign) -> None:
        target, value = _variable(node.targets[0]), node.value
        if viewed := _variable(value):
            self._unwritten.add(target)
            if viewed in self._fresh:
                self._fresh.add(target)
        elif isinstance(value, ast.Call) and ast.unparse(value.func).startswith("empty_strided"):
            self._unwritten.add(target)
            self._fresh.add(target)
        elif isinstance(value, ast.Call) and ast.unparse(value.func) == "async_compile.triton":
            name, text = map(ast.literal_eval, value.args[:2])
            self._parameters[target] = _triton_parameters(name, _functions(ast.parse(text)))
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
        unknown = [_Parameter("in_out_ptr", written=True, loaded=True)] * len(call.args)
        arguments: list[Argument] = []
        results: list[str] = []
        for parameter, given in zip(self._parameters.get(name) or unknown, call.args, strict=False):
            variable = _variable(given)
            # A buffer that is reused only for its memory is not an input, whatever it contains.
            empty = self._unwritten if parameter.written and not parameter.loaded else self._fresh
            is_read = (parameter.loaded and not parameter.written) or variable not in empty
            arguments.append(Argument(parameter.name, is_read, parameter.written))
            results += [variable] * parameter.written
        self._note_written(results)
        self.code.kernels.append(KernelCall(name, kind, call.lineno, arguments, _numbers(results)))

    def _note_written(self, variables: list[str]) -> None:
        self._unwritten.difference_update(variables)
        self._fresh.difference_update(variables)
