"""Delivers real tensors to probes. Every kind of probe goes through this module.

Eager code calls the probe directly. Compiled code calls it through an op that the compiler must
keep in order. That op carries the tensors, the sizes, and a key under which the probe and its
constant values are stored.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence

import torch
from torch_simple_trace._blocks import own_ops
from torch_simple_trace._probes import gradients, templates
from torch_simple_trace._probes.probe import Probe
from torch_simple_trace._torch_internals import probing

Tensors = Sequence[torch.Tensor]


@dataclasses.dataclass(frozen=True)
class _Compiled:
    probe: Probe
    template: templates.Template


_compiled: dict[str, _Compiled] = {}


def fire(
    kind: Callable[..., Probe],
    settings: tuple[object, ...],
    values: tuple[object, ...],
    watched: Tensors = (),
) -> None:
    """Calls the probe `kind(*settings)` with `values` now, and with `watched`'s gradients later."""
    if torch.compiler.is_dynamo_compiling():
        tensors: list[torch.Tensor] = []
        sizes: list[int] = []
        key = _register(kind, settings, templates.take_apart(values, tensors, sizes))
        _fire_in_graph(key, tensors, sizes, list(watched))
    elif probing.is_being_compiled():
        warn(f"{kind(*settings).name} is left out of a graph that torch.compile does not trace")
    else:
        probe = kind(*settings)
        if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            warn(f"{probe.name} is left out of a torch.jit.trace")
        _fire_now(probe, values, watched)


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=1)  # the user's line is not on the stack in compiled code


def _register(
    kind: Callable[..., Probe], settings: tuple[object, ...], template: templates.Template
) -> str:
    probe = kind(*settings)
    if probing.traces_control_flow():
        raise RuntimeError(
            f"{probe.name} cannot work inside torch.cond, while_loop, scan, map or flex_attention: "
            "probe their inputs or results"
        )
    key = f"probe_{len(_compiled)}"
    _compiled[key] = _Compiled(probe, template)
    return key


def _fire_in_graph(key: str, tensors: Tensors, sizes: Sequence[int], watched: Tensors) -> None:
    """Dynamo does not look inside this. AOTAutograd traces it, and the eager backend runs it."""
    probe = _compiled[key].probe
    if not probing.is_being_compiled():
        return _fire_now(
            probe, templates.put_together(_compiled[key].template, tensors, sizes), watched
        )
    local = [probing.local_part(tensor) for tensor in tensors]
    with torch.no_grad():
        _ops.probe_forward(key, local, sizes)
    for position, tensor in _differentiable(probe, watched):
        if probing.is_graph_input(tensor) and probing.local_part(tensor) is tensor:
            # The input may also be used outside the graph, so hook the real tensor at run time.
            with torch.no_grad():
                _ops.probe_watch(key, position, tensor)
            continue
        partial = probing.is_graph_input(tensor)
        if probing.base_of(tensor) is not None and probing.graph_returns_views():
            partial = True
            warn(
                f"{probe.name} watches a view in a graph that returns views, so the gradient may "
                "be partial or missing: clone the tensor first"
            )
        gradients.watch_in_graph(tensor, functools.partial(_send, key, position), partial)


def _send(key: str, position: int, gradient: torch.Tensor | None, partial: bool) -> None:
    if gradient is not None:
        partial |= probing.is_partial_sum(gradient)
        gradient = probing.local_part(gradient)
    with torch.no_grad():
        _ops.probe_backward(key, position, gradient, partial)


def _fire_now(probe: Probe, values: tuple[object, ...], watched: Tensors) -> None:
    recomputation = probing.recomputation()
    if recomputation is None:
        _run(probe, probe.forward, values)
    # A reentrant checkpoint builds its autograd graph only when it recomputes, so the hooks are
    # added then. A non-reentrant ("plain") one built its graph, and got its hooks, in the first
    # pass.
    if recomputation != "plain":
        for position, tensor in _differentiable(probe, watched):
            _watch(probe, position, tensor, partial=recomputation is not None and tensor.is_leaf)


def _differentiable(probe: Probe, watched: Tensors) -> list[tuple[int, torch.Tensor]]:
    if not torch.is_grad_enabled():
        return []
    found = [(position, tensor) for position, tensor in enumerate(watched) if tensor.requires_grad]
    if probe.needs_gradients and not found:
        warn(f"{probe.name} got no tensor that requires a gradient")
    return found


def _watch(probe: Probe, position: int, tensor: torch.Tensor, *, partial: bool) -> None:
    def receive(gradient: torch.Tensor | None, partial: bool) -> None:
        partial |= gradient is not None and probing.is_partial_sum(gradient)
        _run(probe, probe.backward, (position, gradient, partial))

    gradients.watch(tensor, (probe.key, position), receive, partial)


def _run(probe: Probe, method: Callable[..., None], values: tuple[object, ...]) -> None:
    if probe.is_for_this_rank():
        with own_ops(), torch.no_grad():
            method(*templates.with_tensors(values, _bare))
        probe.pass_text_to_trace()


def _bare(tensor: torch.Tensor) -> torch.Tensor:
    return probing.local_part(torch.func.debug_unwrap(tensor)).detach()


def _found(key: str) -> _Compiled:
    if key not in _compiled:
        raise RuntimeError("this graph holds a probe of another process: export it without probes")
    return _compiled[key]


def _kept(probe: Probe, tensor: torch.Tensor) -> torch.Tensor:
    """Copies the tensor if the probe may keep it, because Inductor reuses its buffers."""
    with own_ops():
        return tensor.clone() if probe.keeps_tensors else tensor


def _forward(key: str, tensors: Tensors, sizes: Sequence[int]) -> None:
    compiled = _found(key)
    tensors = [_kept(compiled.probe, tensor) for tensor in tensors]
    _fire_now(compiled.probe, templates.put_together(compiled.template, tensors, sizes), ())


def _backward(key: str, position: int, gradient: torch.Tensor | None, partial: bool) -> None:
    probe = _found(key).probe
    gradient = None if gradient is None else _kept(probe, gradient)
    _run(probe, probe.backward, (position, gradient, partial))


def _watch_input(key: str, position: int, tensor: torch.Tensor) -> None:
    probe = _found(key).probe
    if not tensor.requires_grad:
        message = (
            f"{probe.name} gets no gradient for an input that the graph does not differentiate"
        )
        warn(message)
    elif probing.recomputation() != "plain":
        _watch(probe, position, tensor, partial=False)


def _define(name: str, arguments: str, kernel: Callable[..., None]) -> None:
    _library.define(f"{name}(str key, {arguments}) -> ()")
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"simple_trace::{name}", lambda *arguments: None, lib=_library)
    probing.keep_in_order(f"simple_trace::{name}")


_library = torch.library.Library("simple_trace", "FRAGMENT")
_define("probe_forward", "Tensor[] tensors, SymInt[] sizes", _forward)
_define("probe_backward", "int position, Tensor? gradient, bool partial", _backward)
_define("probe_watch", "int position, Tensor tensor", _watch_input)
_ops = torch.ops.simple_trace
probing.runs_while_dynamo_traces(_register)
probing.goes_into_the_graph(_fire_in_graph)
