"""Stress tests with programs that could make the tracer's memory or time grow without bound."""

import contextlib
import io
import itertools
import mmap
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch_simple_trace as st
from stress_checks import X, calls_in, check

MOST_MEGABYTES = 8
AUTOGRAD_NODES_KEPT = 1 << 19
RECORDED: dict[str, Any] = {"output": "run.trace", "keep": "1MB", "nan": True}


def megabytes_held() -> float:
    """The resident memory, not counting file-backed pages, which the kernel can reclaim."""
    resident, of_files = map(int, Path("/proc/self/statm").read_text().split()[1:3])
    return (resident - of_files) * mmap.PAGESIZE / 2**20


def megabytes_gained(work: Callable[[int], object], times: int, **options: Any) -> float:
    """Runs `work` many times, and returns how much memory grew after the first tenth of them."""
    held = []
    with st.simple_trace(**options):
        for tenth in range(10):
            for number in range(tenth * times // 10, (tenth + 1) * times // 10):
                work(number)
            held.append(megabytes_held())
    gained = max(held) - held[0]
    check(gained < MOST_MEGABYTES, f"memory grew by {gained:.0f} MB")
    return gained


def flat_memory(scale: float) -> str:
    tensors = [X.clone() for _ in range(99)]
    ops = 1000 * int(scale * 100_000)

    def hundred_ops(_: int) -> None:
        torch._foreach_neg_(tensors)

    recorded = megabytes_gained(hundred_ops, ops // 100, output="run.trace", keep="64MB")
    shown = [f"{sys.prefix}/bin/simple-trace", "show", "run.trace", "--open"]
    newest = int(re.findall(r"#(\d+)", subprocess.check_output(shown, text=True))[0])
    check(ops - 100 <= newest < ops, f"{ops} ops ran, but the last has the index {newest}")
    check(Path("run.trace").stat().st_size <= 64 << 20, "the file outgrew keep")
    printed = megabytes_gained(hundred_ops, ops // 5000, output=os.devnull, norms=True, nan=True)
    return f"{ops:,} ops gained {recorded:.1f} MB; {ops // 50:,} as text with nan, {printed:.1f} MB"


def long_training(scale: float) -> str:
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    model.register_parameter("unused", torch.nn.Parameter(torch.ones(1)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    average = model[0].get_parameter("weight").detach().bfloat16()
    steps = int(scale * 30_000)

    def step(number: int) -> None:
        # The table of autograd's nodes has a fixed size, but its pages count only once touched.
        for _ in range(AUTOGRAD_NODES_KEPT if number == 0 else 0):
            model.get_parameter("unused").neg()
        batch = torch.randn(16, 4, requires_grad=True)
        torch.autograd.backward((model(batch) - torch.randn(16, 1)).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        average.lerp_(torch.randn_like(average), 0.5)

    options = {"check": True, "memory": True, "output": "run.trace", "keep": "1MB"}
    return f"{steps:,} steps under check gained {megabytes_gained(step, steps, **options):.1f} MB"


def evaluated_code(scale: float) -> str:
    times = int(scale * 500_000)

    def evaluate(number: int) -> None:
        name = f"<cell {number}>" if number % 2 else "<string>"
        eval(compile("\n" * (number % 7) + "X.neg()", name, "eval"))

    gained = megabytes_gained(evaluate, times, **RECORDED)
    lines = [call["line"] for call in calls_in("run.trace")]
    expected = [number % 7 + 1 for number in range(times - len(lines), times)]
    check(bool(lines) and lines == expected, "evaluated code has a wrong line")
    with st.simple_trace(output="late.trace"):
        line = (X.neg(), sys._getframe().f_lineno)[1]
    late = calls_in("late.trace")[0]
    check((late["file"], late["line"]) == (__file__, line), "a later op has a wrong line")
    return f"{times:,} evaluations gained {gained:.1f} MB, and every line is right"


def labels(scale: float) -> str:
    def serve(request: int) -> None:
        for token in range(100):
            with torch.profiler.record_function(f"request {request} token {token}"):
                X.neg()

    def request_on_a_thread(request: int) -> None:
        thread = threading.Thread(target=serve, args=(request,))
        thread.start()
        thread.join()

    threads = int(scale * 10_000)
    gained = megabytes_gained(request_on_a_thread, threads, **RECORDED)
    return f"{100 * threads:,} labels on {threads:,} threads gained {gained:.1f} MB"


def new_masks(scale: float) -> str:
    torch.set_num_threads(1)  # on a busy machine, waiting for the other threads takes minutes
    layer = torch.nn.TransformerEncoderLayer(8, 1, 8, batch_first=True, dropout=0).eval()
    tokens = torch.randn(1, 4, 8)

    @torch.no_grad()
    def infer(_: int) -> None:
        layer(tokens, src_mask=torch.nn.Transformer.generate_square_subsequent_mask(4))

    times = int(scale * 100_000)
    return f"{times:,} new masks gained {megabytes_gained(infer, times, nan=True):.1f} MB"


def new_modules(scale: float) -> str:
    def build_and_call(number: int) -> None:
        kind = type(f"Model{number}", (torch.nn.Sequential,), {})
        kind(torch.nn.ReLU())(X)

    times = int(scale * 100_000)
    gained = megabytes_gained(build_and_call, times, **RECORDED)
    return f"{times:,} models, each of a new class, gained {gained:.1f} MB"


def new_outputs(scale: float) -> str:
    def trace_request(number: int) -> None:
        with st.simple_trace(output=f"{number}.trace"):
            X.neg()

    times = int(scale * 20_000)
    gained = megabytes_gained(trace_request, times, output=os.devnull)
    return f"{times:,} requests, each with its own file, gained {gained:.1f} MB"


def many_parameters(scale: float) -> str:
    """One foreach op makes NaN in every parameter, in each step."""
    count = 1000
    parameters = [torch.zeros(2, dtype=torch.half, requires_grad=True) for _ in range(count)]
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    optimizer = torch.optim.Adam(parameters, foreach=True)

    def step(_: int) -> None:
        torch.nn.utils.vector_to_parameters(torch.zeros(2 * count, dtype=torch.half), parameters)
        optimizer.step()

    before = megabytes_held()
    steps = max(10, int(scale * 200))
    with contextlib.redirect_stderr(io.StringIO()) as messages:
        gained = megabytes_gained(step, steps, nan=True)
    in_all = megabytes_held() - before
    check(in_all < 64, f"the search took {in_all:.0f} MB")
    check("was made by aten::_foreach_addcdiv_" in messages.getvalue(), "no report came")
    return f"{count:,} spoilt parameters took {in_all:.0f} MB; {steps} steps gained {gained:.1f} MB"


def wide_module(scale: float) -> str:
    seconds = []
    widths = [int(scale * 5000), int(scale * 50_000)]
    for width in widths:
        model = torch.nn.Sequential(*(torch.nn.ReLU() for _ in range(width)))
        with st.simple_trace(output=f"{width}.trace"):
            start = time.process_time()
            model(X)
            seconds.append(time.process_time() - start)
        paths = itertools.groupby(call["module"] for call in calls_in(f"{width}.trace"))
        expected = [f"Sequential.{child}" for child in range(width)]
        check([path for path, _ in paths] == expected, "a module has a wrong path")
    gained = megabytes_gained(lambda _: model(X), 10, **RECORDED)
    ratio = seconds[1] / seconds[0]
    return f"{widths[1]:,} children took {ratio:.1f} times a tenth's time; {gained:.1f} MB gained"


TRIALS = (
    flat_memory,
    long_training,
    evaluated_code,
    labels,
    new_masks,
    new_modules,
    new_outputs,
    many_parameters,
    wide_module,
)
