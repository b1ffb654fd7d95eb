"""Follows a Triton kernel's pointers through its source, to learn which it loads and stores."""

import ast
import dataclasses
from collections.abc import Callable, Iterable, Mapping

_DEEPEST_CALL = 12
_LOADS = ("load", "gather")
_STORES = ("store", "scatter")
# These functions return a pointer into the same tensor. If a pointer is passed to any other
# function whose source is not available, it counts as having escaped.
_KEEPS_POINTER = (
    *("block_ptr", "advance", "descriptor", "multiple_of", "max_con", "where", "cast"),
    *("broadcast", "expand_dims", "reshape", "trans", "permute", "static_", "device_"),
)

# A value is either the set of kernel parameters that it may point into, or a boolean constant.
_Value = frozenset[str] | bool
_Scope = dict[str, _Value]
_NOTHING: frozenset[str] = frozenset()


@dataclasses.dataclass(frozen=True)
class Function:
    definition: ast.FunctionDef
    find: Callable[[str], "Function | None"]  # looks up a function that it calls, by dotted name


@dataclasses.dataclass
class Uses:
    loaded: set[str] = dataclasses.field(default_factory=set)
    stored: set[str] = dataclasses.field(default_factory=set)
    escaped: set[str] = dataclasses.field(default_factory=set)  # passed to unknown code


def of(kernel: Function, pointers: Iterable[str], switches: Mapping[str, bool]) -> Uses:
    """Finds how `pointers` are used. Branches that the constant `switches` rule out are skipped."""
    uses = Uses()
    scope: _Scope = {name: frozenset([name]) for name in pointers}
    _Walk(kernel, uses, 0).block(kernel.definition.body, scope | dict(switches))
    return uses


def _pointers(*values: _Value) -> frozenset[str]:
    return _NOTHING.union(*(value for value in values if not isinstance(value, bool)))


def _merge(scope: _Scope, other: _Scope) -> None:
    for name, value in other.items():
        if scope.setdefault(name, value) != value:
            scope[name] = _pointers(scope[name], value)


class _Walk:
    def __init__(self, function: Function, uses: Uses, depth: int) -> None:
        self._function = function
        self._uses = uses
        self._depth = depth
        self.returned = _NOTHING

    def block(self, statements: list[ast.stmt], scope: _Scope) -> None:
        for statement in statements:
            self._statement(statement, scope)

    def _statement(self, statement: ast.stmt, scope: _Scope) -> None:
        match statement:
            case ast.Assign(targets=[target, *_], value=value):
                self._assign(target, value, scope)
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                self._assign(target, value, scope)
            case ast.AugAssign(target=target, value=value):
                self._assign(target, ast.BinOp(target, ast.Add(), value), scope)
            case ast.Return(value=ast.expr() as value):
                self.returned |= _pointers(self._value(value, scope))
            case ast.Expr(value=value):
                self._value(value, scope)
            case ast.If(test=test, body=body, orelse=orelse):
                if isinstance(truth := self._value(test, scope), bool):
                    return self.block(body if truth else orelse, scope)
                other = dict(scope)
                self.block(body, scope)
                self.block(orelse, other)
                _merge(scope, other)
            case ast.For(iter=head, body=body) | ast.While(test=head, body=body):
                for _ in range(2):  # the second pass sees what the first one assigned
                    self._value(head, scope)
                    before = dict(scope)
                    self.block(body, scope)
                    _merge(scope, before)
            case ast.With(body=body):
                self.block(body, scope)

    def _assign(self, target: ast.expr, value: ast.expr, scope: _Scope) -> None:
        pairs = [(target, value)]
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            pairs = list(zip(target.elts, value.elts, strict=False))
        for names, found in [(names, self._value(each, scope)) for names, each in pairs]:
            scope.update({n.id: found for n in ast.walk(names) if isinstance(n, ast.Name)})

    def _value(self, node: ast.AST, scope: _Scope) -> _Value:
        match node:
            case ast.Name(id=name):
                return scope.get(name, _NOTHING)
            case ast.Constant(value=bool() as truth):
                return truth
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                found = self._value(operand, scope)
                return not found if isinstance(found, bool) else _NOTHING
            case ast.Attribute(attr="dtype" | "type" | "shape"):
                return _NOTHING
            case ast.Call():
                return self._call(node, scope)
        parts = [self._value(child, scope) for child in ast.iter_child_nodes(node)]
        return _NOTHING if isinstance(node, ast.Compare) else _pointers(*parts)

    def _call(self, call: ast.Call, scope: _Scope) -> _Value:
        positional = [self._value(argument, scope) for argument in call.args]
        named = {keyword.arg or "": self._value(keyword.value, scope) for keyword in call.keywords}
        receiver = _pointers(self._value(call.func, scope))
        passed = receiver | _pointers(*positional, *named.values())
        if not passed:
            return _NOTHING
        dotted = ast.unparse(call.func)
        if self._depth < _DEEPEST_CALL and (callee := self._function.find(dotted)):
            names = [parameter.arg for parameter in callee.definition.args.args]
            inner = _Walk(callee, self._uses, self._depth + 1)
            inner.block(callee.definition.body, dict(zip(names, positional, strict=False)) | named)
            return inner.returned

        name = dotted.rpartition(".")[2]
        loads, stores = (any(word in name for word in words) for words in (_LOADS, _STORES))
        if "atomic_" in name:
            loads = stores = True
        if loads or stores:
            address = receiver or _pointers(*positional[:1], named.get("pointer", _NOTHING))
            self._uses.loaded |= address if loads else _NOTHING
            self._uses.stored |= address if stores else _NOTHING
            self._uses.escaped |= passed - address
            return _NOTHING
        if not receiver and not any(word in name for word in _KEEPS_POINTER):
            self._uses.escaped |= passed
        return passed
