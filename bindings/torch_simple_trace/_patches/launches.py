"""Patches Triton launches and CUDA graph replays to be traced. Importing this applies it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch_simple_trace import _console, _native
from torch_simple_trace._blocks import own_ops
from torch_simple_trace._compiled import triton_launches
from torch_simple_trace._torch_internals.adapters import adapts

_NO_TRITON = "Triton kernels have no lines of their own"


def _replace(owner: Any, name: str, wrapper: Callable[..., object]) -> None:
    """Installs a wrapper, and tells Dynamo to skip it as it skips torch's and Triton's own code."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(wrapper.__code__, frames._FrameExecStrategy(skip, skip))
    setattr(owner, name, functools.wraps(getattr(owner, name))(wrapper))


@adapts("torch.cuda.graphs", otherwise="the replays of CUDA graphs are not traced")
def _trace_replays(graphs: Any) -> None:
    replay = graphs.CUDAGraph.replay
    op = _native.OutsideOp("cuda::graph_replay", "CUDAGraph", _native.REPLAY, [], {}, None)
    quietly = own_ops()(replay)  # it runs ops of its own to advance the random generator

    def replay_traced(graph: object) -> object:
        return op.run([], quietly, (graph,), None) if _native.enabled() else replay(graph)

    _replace(graphs.CUDAGraph, "replay", replay_traced)


def _trace_launches(kernel_type: Any) -> None:
    run = kernel_type.run

    def run_traced(kernel: Any, /, *args: object, **kwargs: object) -> object:
        described = None
        if _native.enabled() and not kwargs.get("warmup"):
            try:
                described = triton_launches.describe(kernel, args, kwargs)
            except Exception as error:  # a failure of the tracer must not stop the program
                _console.report_loss(
                    f"a Triton kernel has no line of its own: {error!r}", lasts=False
                )
        if described is None:
            return run(kernel, *args, **kwargs)
        return described[0].run(described[1], run, (kernel, *args), kwargs)

    _replace(kernel_type, "run", run_traced)


@adapts("triton.runtime.jit", otherwise=_NO_TRITON)
def _trace_compiled_kernels(jit: Any) -> None:
    _trace_launches(jit.JITFunction)


@adapts("triton.runtime.interpreter", otherwise=_NO_TRITON)
def _trace_interpreted_kernels(interpreter: Any) -> None:
    _trace_launches(interpreter.InterpretedFunction)


@adapts("triton.runtime.autotuner", otherwise="Triton's autotuning appears in the trace")
def _mute_autotuning(autotuner: Any) -> None:
    """Hides autotuning, because tracing would slow its launches and might change which one wins."""
    bench = autotuner.Autotuner._bench

    def bench_quietly(*args: object, **kwargs: object) -> object:
        with own_ops():
            return bench(*args, **kwargs)

    _replace(autotuner.Autotuner, "_bench", bench_quietly)
