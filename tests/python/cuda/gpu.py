"""What the CUDA tests share. They run on a real GPU, or under tools/simulated_gpu.sh."""

import atexit
import contextlib
import ctypes
import textwrap
import time
from pathlib import Path

import pytest
import torch
import torch_simple_trace as st
from harness import PROGRAMS, python

cuda = ctypes.CDLL(None)
SIMULATED = hasattr(cuda, "simulated_gpu_count")
COUNTS = "launches", "violations", "own launches", "allocations", "events", "copies", "waits"

only_simulated = pytest.mark.skipif(not SIMULATED, reason="needs the simulated GPU's controls")
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


# After backward() has returned, autograd's thread for the device needs the interpreter lock once
# more. If Python is shutting down by then, torch aborts, with or without the tracer.
atexit.register(time.sleep, 0.2)


@contextlib.contextmanager
def counted():
    """Fills a dictionary with what the simulated GPU counts during the block."""
    counts = {}
    before = [cuda.simulated_gpu_count(i) for i in range(len(COUNTS))]
    yield counts
    counts |= {name: cuda.simulated_gpu_count(i) - before[i] for i, name in enumerate(COUNTS)}


@contextlib.contextmanager
def work_waits_to_be_asked_for():
    cuda.simulated_gpu_set_delay(60_000_000)
    try:
        yield
    finally:
        cuda.simulated_gpu_set_delay(1000)
        torch.cuda.synchronize()


def write_through_pointer(tensor, numbers):
    """Writes on the current stream, with no op, as an extension's kernel would."""
    source = (ctypes.c_float * len(numbers))(*numbers)
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    size, host_to_device = ctypes.c_size_t(ctypes.sizeof(source)), 1
    target = ctypes.c_void_p(tensor.data_ptr())
    assert cuda.cudaMemcpyAsync(target, source, size, host_to_device, stream) == 0
    return tensor


def holding(answer):
    """Simulated kernels compute nothing, so this makes an `out=` that holds the answer already."""
    with st.no_trace():
        return answer.cuda()


def index_out_of_range(x):
    index = torch.tensor([10**6]).cuda()
    if SIMULATED:
        cuda.simulated_gpu_fail_kernel(1)
    return x.index_select(0, index)


def script(code, *arguments, env=None, **options):
    """Runs `code` in a process of its own, which must break none of CUDA's rules."""
    path = f"{Path(__file__).parent}:{PROGRAMS.parent}:{PROGRAMS}"
    prelude = "import gpu, torch, torch_simple_trace as st\n"
    done = python(
        prelude + textwrap.dedent(code),
        *arguments,
        env={"PYTHONPATH": path} | (env or {}),
        **options,
    )
    assert "violation" not in done.stderr and done.returncode >= 0, done.stderr[-3000:]
    return done
