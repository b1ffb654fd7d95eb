"""The simulated GPU notices what it claims to, or the other tests would prove nothing."""

import re

from gpu import only_simulated
from harness import ROOT, run

pytestmark = only_simulated

PROGRAM = """
import ctypes, os, threading, torch
cuda = ctypes.CDLL(None)

def attempt(work):
    try:
        work()
    except RuntimeError:
        pass

x = torch.arange(100_000.0).view(100, -1).t()
assert torch.equal(x.to("cuda:1").to("cuda:0").cpu(), x)

cuda.simulated_gpu_set_delay(60_000_000)
first, second = torch.cuda.Stream(), torch.cuda.Stream()
source, early, late = (torch.full((1,), n).pin_memory() for n in (1, 2, 3))
y = torch.zeros(1, dtype=torch.long).cuda()
with torch.cuda.stream(first):
    y.copy_(source, non_blocking=True)
with torch.cuda.stream(second):
    early.copy_(y, non_blocking=True)
    second.wait_stream(first)
    late.copy_(y, non_blocking=True)
assert (early.item(), late.item()) == (2, 3)
second.synchronize()
assert (early.item(), late.item()) == (0, 1)

if os.fork() == 0:
    cuda.cudaDeviceSynchronize()
    os._exit(0)
os.wait()
cuda.cudaStreamQuery(ctypes.c_void_p(64))
cuda.cudaGetLastError()

handle = ctypes.c_void_p(first.cuda_stream)
cuda.cudaStreamBeginCapture(handle, 0)
thread = threading.Thread(target=lambda: cuda.cudaStreamQuery(None))
thread.start(), thread.join()
cuda.cudaStreamQuery(handle)
assert cuda.cudaStreamEndCapture(handle, ctypes.byref(ctypes.c_void_p())) == 901
cuda.cudaGetLastError()

cuda.simulated_gpu_fail_kernel(1)
y.neg(), y.neg()
attempt(torch.cuda.synchronize)
attempt(y.neg)
os._exit(7)
"""


def test_work_is_late_and_in_order_and_each_forbidden_call_is_counted():
    done = run(ROOT / "tools/simulated_gpu.sh", "python3", "-c", PROGRAM, check=False)
    assert done.returncode == 7, done.stderr
    assert re.findall(r"violation: \w+ (.*)", done.stderr) == [
        "in a forked child",
        "with a stream that does not exist",
        "during another thread's capture",
        "during this thread's capture",
        "after the device's error was reported",
    ]
    assert done.stderr.endswith("simulated GPU: 2 launches, 5 violations\n")


HIDDEN_OPS_PROGRAM = """
import contextlib, ctypes, os, sys, torch

def attempt(work, profiled):
    torch.autograd._enable_record_function(profiled)
    with contextlib.suppress(RuntimeError):
        work()

y = torch.zeros(1).cuda()
ctypes.CDLL(None).simulated_gpu_fail_kernel(1)
y.neg()
attempt(torch.cuda.synchronize, profiled=False)
attempt(y.neg, profiled=False)
print("the program goes on", file=sys.stderr)
attempt(y.neg, profiled=True)
os._exit(0)
"""


def test_an_error_that_only_the_tracers_ops_have_met_is_not_held_against_the_program():
    done = run(ROOT / "tools/simulated_gpu.sh", "python3", "-c", HIDDEN_OPS_PROGRAM)
    by_tracer, by_program = done.stderr.split("the program goes on")
    assert "after the device's error was reported" in by_tracer
    assert by_program.strip() == "simulated GPU: 1 launches, 1 violations"
