"""What probes need to know of autograd, tensor subclasses and the compiler."""

import functools
import sys
import traceback
import types
from collections.abc import Callable
from typing import Any

import torch
from torch_simple_trace._torch_internals import RUN_BACKWARD
from torch_simple_trace._torch_internals.adapters import adapts


def keep_in_order(op: str) -> None:
    """Tell the compiler that it may neither drop nor reorder an op that returns nothing."""
    library: Any = torch._library
    library.simple_registry.singleton.find(op).effect.register(library.effects.EffectType.ORDERED)


def runs_while_dynamo_traces(function: Callable[..., object]) -> None:
    @adapts("torch._dynamo", otherwise="probes break the graph")
    def mark(dynamo: Any) -> None:
        dynamo.assume_constant_result(function)


def goes_into_the_graph(function: Callable[..., object]) -> None:
    @adapts("torch._dynamo", otherwise="probes break the graph")
    def mark(dynamo: Any) -> None:
        dynamo.allow_in_graph(function)
        torch.fx.node.has_side_effect(function)


def forget_compiled_code() -> None:
    """Clears Dynamo's compiled code, because it does not notice when a module's hooks change."""
    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset_code_caches()


def uncompiled(model: torch.nn.Module) -> torch.nn.Module:
    inner: torch.nn.Module = model._modules.get("_orig_mod") or model
    return inner if type(model).__name__ == "OptimizedModule" else model


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a DTensor's local shard, which needs no collective, or any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def is_partial_sum(tensor: torch.Tensor) -> bool:
    return any(placement.is_partial() for placement in getattr(tensor, "placements", ()))


def is_being_compiled() -> bool:
    """Whether a compiler is tracing, so that tensors are placeholders without values."""
    kinds = torch._C._TorchDispatchModeKey
    modes = map(torch._C._get_dispatch_mode, (kinds.FAKE, kinds.PROXY, kinds.FUNCTIONAL))
    return any(mode is not None for mode in modes)


def is_graph_input(tensor: torch.Tensor) -> bool:
    return tensor.grad_fn is None or tensor.grad_fn.name() == "torch::autograd::Error"


def is_compiled_output(tensor: torch.Tensor) -> bool:
    return tensor.grad_fn is not None and tensor.grad_fn.name() == "CompiledFunctionBackward"


def graph_returns_views() -> bool:
    """Whether the graph that AOTAutograd is tracing returns any views.

    Torch recreates such outputs outside the graph, so their gradients bypass the views inside it.
    """
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "aot_dispatch_autograd_graph":
            outputs = frame.f_locals["fw_metadata"].output_info
            return any(output.output_type.name.startswith("alias_of") for output in outputs)
    return False


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def after_backward(action: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(action)


def recomputation() -> str | None:
    """Whether a checkpoint is repeating the forward pass: "reentrant", "plain" or None."""
    if torch._C._current_graph_task_id() == -1:
        return None
    for frame, _ in traceback.walk_stack(None):
        code = frame.f_code
        if code.co_name == RUN_BACKWARD:
            break
        if code.co_filename.endswith("torch/utils/checkpoint.py"):
            if code.co_name == "backward":
                return "reentrant"
            if code.co_name == "recompute_fn":
                return "plain"
    return None


def traced_frames() -> list[traceback.FrameSummary]:
    """The frames that Dynamo is tracing, outermost first."""
    return list(torch._guards.TracingContext.extract_stack())


def traces_control_flow() -> bool:
    """Whether Dynamo is inside a branch of torch.cond, the body of a loop op, or the like."""
    tracer = _translator().output.current_tracer
    while tracer.parent is not None:
        name = getattr(tracer.source_target, "__name__", str(tracer.source_target))
        if any(word in name for word in ("cond", "while_loop", "scan", "map", "flex_attention")):
            return True
        tracer = tracer.parent
    return False


def traced_local(name: str) -> Any:
    """The real object behind a local of the function that Dynamo is tracing.

    Raises LookupError if there is none, as for a tensor that the graph computes.
    """
    output = _translator().output
    return _real_object(output.current_tx.symbolic_locals[name], output)


def _translator() -> Any:
    return torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()


def _real_object(variable: Any, output: Any) -> Any:
    """Returns the object behind a Dynamo variable.

    It guards only on the object's identity, so that a callback can append to a list without causing
    a recompilation.
    """
    dynamo: Any = torch._dynamo
    lazy = isinstance(variable, dynamo.variables.LazyVariableTracker) and not variable.is_realized()
    source = variable.source
    if source is not None:
        scope = {"G": output.global_scope, "L": output.local_scope}
        name = source.name() if callable(source.name) else source.name
        value = eval(name, scope | dynamo.guards._get_closure_vars())
        if not isinstance(value, int | float | str | types.NoneType):
            is_method = getattr(value, "__self__", None) is not None and hasattr(source, "member")
            guarded = source.base if is_method else source
            dynamo.guards.install_guard(guarded.make_guard(dynamo.guards.GuardBuilder.ID_MATCH))
            return value
    variable = variable.realize() if lazy else variable
    if isinstance(variable, dynamo.variables.NestedUserFunctionVariable):
        return _real_function(variable, output)
    if isinstance(variable, dynamo.variables.functions.FunctoolsPartialVariable):
        keywords = {key: _real_object(item, output) for key, item in variable.keywords.items()}
        function, *given = (_real_object(item, output) for item in (variable.func, *variable.args))
        return functools.partial(function, *given, **keywords)
    if not variable.is_python_constant() or variable.python_type() in (list, dict, set):
        raise LookupError
    return variable.as_python_constant()


def _real_function(function: Any, output: Any) -> types.FunctionType:
    def items(variable: Any) -> list[Any]:
        return [] if variable is None else list(variable.items)

    contents = [output.side_effects.load_cell(cell) for cell in items(function.closure)]
    return types.FunctionType(
        function.code.as_python_constant(),
        function.f_globals,
        argdefs=tuple(_real_object(item, output) for item in items(function.defaults)),
        closure=tuple(types.CellType(_real_object(item, output)) for item in contents),
    )
