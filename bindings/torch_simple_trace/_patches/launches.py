"""Patches Triton launches to be traced, and autotuning not to be. Importing this applies it."""

from typing import Any

from torch_simple_trace import _console, _native
from torch_simple_trace._blocks import own_ops
from torch_simple_trace._compiled import triton_launches
from torch_simple_trace._torch_internals.adapters import adapts, replace

_NO_TRITON = "Triton kernels have no lines of their own"
_NO_TUNING = "autotuning appears in the trace"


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

    replace(kernel_type, "run", run_traced)


@adapts("triton.runtime.jit", otherwise=_NO_TRITON)
def _trace_compiled_kernels(jit: Any) -> None:
    _trace_launches(jit.JITFunction)


@adapts("triton.runtime.interpreter", otherwise=_NO_TRITON)
def _trace_interpreted_kernels(interpreter: Any) -> None:
    _trace_launches(interpreter.InterpretedFunction)


def _mute(owner: Any, name: str) -> None:
    """Hides autotuning, whose ops would shift the indexes of all later calls when a cache is cold.

    Tracing would also slow its launches, and might change which one wins.
    """
    tune = getattr(owner, name)

    def tune_quietly(*args: object, **kwargs: object) -> object:
        with own_ops():
            return tune(*args, **kwargs)

    replace(owner, name, tune_quietly)


@adapts("triton.runtime.autotuner", otherwise=_NO_TUNING)
def _mute_tritons_autotuning(autotuner: Any) -> None:
    _mute(autotuner.Autotuner, "_bench")
    # With a cache on disk, the arguments are also reset after tuning only if that is cold.
    _mute(autotuner.Autotuner, "check_disk_cache")


@adapts("torch._inductor.runtime.triton_heuristics", otherwise=_NO_TUNING)
def _mute_inductors_autotuning(heuristics: Any) -> None:
    _mute(heuristics.CachingAutotuner, "bench")
    _mute(heuristics.CachingAutotuner, "benchmark_all_configs")


@adapts("torch._inductor.codegen.multi_kernel", otherwise=_NO_TUNING)
def _mute_choice_among_kernels(multi_kernel: Any) -> None:
    _mute(multi_kernel.MultiKernelCall, "benchmark_sub_kernels")
