"""Runs a model under the tracer, and leaves it as it was."""

import contextlib
import json
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch_simple_trace import _modules, _switches

Call = dict[str, Any]
Observer = Callable[[Call, Sequence[torch.Tensor]], None]

_observers: list[Observer] = []
# Tracing is process-wide and the latest setting wins, so two checks cannot run at the same time.
_one_at_a_time = threading.RLock()


@contextlib.contextmanager
def trial(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Yields the model, set up to run op by op, and afterwards restores any state it changed."""
    modules = list(_modules.by_path(model).values())
    flags = [(module, module.training) for module in modules]
    buffers = [
        (module, name, buffer, buffer.detach().clone())
        for module in modules
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        if not torch.nn.parameter.is_lazy(buffer)
    ]
    devices = {tensor.device for tensor in model.parameters()}
    accelerators = [device for device in devices if device.type in ("cuda", "xpu")]
    kind = accelerators[0].type if accelerators else "cuda"
    with contextlib.ExitStack() as stack:
        stack.enter_context(_one_at_a_time)
        stack.enter_context(torch.random.fork_rng(accelerators, device_type=kind))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        # The fast path would run a whole transformer layer as one op, which hides its submodules.
        fast_path = torch.backends.mha.get_fastpath_enabled()
        stack.callback(torch.backends.mha.set_fastpath_enabled, fast_path)
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            yield modules[0]
        finally:
            for module, training in flags:
                module.training = training
            for module, name, buffer, saved in buffers:
                setattr(module, name, buffer)
                _put_back(buffer, saved)


def _put_back(buffer: torch.Tensor, saved: torch.Tensor) -> None:
    """Restores through `.data`, so that a graph that still awaits its backward pass stays valid."""
    if buffer.layout != torch.strided or 0 in buffer.stride() or buffer.shape != saved.shape:
        buffer.data = saved
    else:
        with torch.inference_mode(buffer.is_inference()):
            buffer.data.copy_(saved)


@contextlib.contextmanager
def observed(observer: Observer) -> Iterator[None]:
    """Calls `observer` with each top-level call and its results."""
    _observers.append(observer)
    try:
        with _switches.Guard([("this_thread", b"1")], observed=True, is_exclusive=True):
            yield
    finally:
        _observers.pop()


def place_of(call: Call) -> str | None:
    return None if call["file"] is None else f"{Path(call['file']).name}:{call['line']}"


_library = torch.library.Library("simple_trace", "FRAGMENT")
_library.define("observe(str call, Tensor[] results) -> ()")
_library.impl(
    "observe",
    lambda call, results: _observers[-1](json.loads(call), results),
    "CompositeExplicitAutograd",
)
