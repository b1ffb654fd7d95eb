"""Every thread is traced from its first op, however the switch is moved."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch_simple_trace as st
from harness import find, names, parse, python

pytestmark = pytest.mark.quick


@torch.library.custom_op("threads_test::switch", mutates_args=())
def switch(x: torch.Tensor, on: bool) -> torch.Tensor:
    st.enable_simple_trace(output="t.txt") if on else st.disable_simple_trace()
    return x.neg()


def test_running_and_new_threads_are_traced_from_their_first_op(traced):
    def work():
        torch.ones(2).sum()
        return threading.get_native_id()

    with ThreadPoolExecutor(1) as running:
        running.submit(work).result()
        with traced(norms=True) as calls, ThreadPoolExecutor(1) as new:
            tids = [work(), running.submit(work).result(), new.submit(work).result()]
    main, *others = [
        [(c.op, c.kernel, c.arguments, c.results) for c in calls if c.tid == tid] for tid in tids
    ]
    assert main and others == [main, main]


def test_a_threads_first_op_may_raise(traced):
    x = torch.ones(2, 3)
    with traced() as calls, ThreadPoolExecutor(1) as new, pytest.raises(RuntimeError):
        new.submit(torch.matmul, x, x).result()
    assert "cannot be multiplied" in find(calls, "aten::matmul").results


def test_this_thread_leaves_others_out_even_if_they_were_traced_before(traced):
    x = torch.ones(2, requires_grad=True)
    with ThreadPoolExecutor(1) as other:
        with traced():
            other.submit(x.exp).result()
        with traced(this_thread=True) as calls:
            other.submit(x.exp).result()
            x.sin().sum().backward()
    assert "aten::cos" in names(calls) and "aten::exp" not in names(calls)


def test_switching_under_busy_threads_leaves_every_call_matched():
    stop = threading.Event()

    def work():
        while not stop.is_set():
            torch.nn.functional.linear(torch.ones(8, 8), torch.ones(8, 8))

    with ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(work) for _ in range(4)]
        for _ in range(100):
            with st.simple_trace(output="t.txt", shapes=True):
                time.sleep(0.002)
        stop.set()
    assert [job.result() for job in jobs] == [None] * 4
    assert len({call.tid for call in parse(Path("t.txt").read_text())}) == 4


def test_switching_inside_inference_mode():
    x = torch.ones(2)
    with torch.inference_mode():
        st.enable_simple_trace(output="t.txt")
        x.sin()
    x.cos()
    with torch.inference_mode():
        st.disable_simple_trace()
        x.tan()
    x.exp()
    assert names(parse(Path("t.txt").read_text())) == ["aten::sin", "aten::cos"]


def test_switching_inside_an_op():
    x = torch.ones(2)
    switch(x, True)
    x.sin()
    switch(x, False)
    x.cos()
    calls = parse(Path("t.txt").read_text())
    assert names(calls) == ["aten::neg", "aten::sin", "threads_test::switch"]


def test_exit_with_a_traced_thread_still_running():
    done = python(
        """
        import threading, torch
        done = threading.Event()
        def work():
            torch.ones(2)
            done.set()
            threading.Event().wait()
        threading.Thread(target=work, daemon=True).start()
        done.wait()
        """,
        trace="norms",
    )
    assert parse(done.stdout) and done.stderr == ""


def test_guards_for_single_threads_are_independent(traced):
    x = torch.ones(2)
    meet = threading.Barrier(2, timeout=60)
    seen = {}

    def serve(name, **options):
        with traced(this_thread=True, **options) as calls:
            meet.wait()
            getattr(x, name)()
            try:
                x.neg().log().sum().item()
            except st.NonFiniteError:
                seen["raised"] = name
            meet.wait()
        seen[name] = calls
        x.tan()

    with traced(depth=1) as others:
        threads = [
            threading.Thread(target=serve, args=["sin"], kwargs={"nan": "raise", "op": "sin,cos"}),
            threading.Thread(target=serve, args=["cos"], kwargs={"depth": 1}),
        ]
        [thread.start() for thread in threads]
        x.exp()
        [thread.join() for thread in threads]
    assert sorted(names(others)) == ["aten::exp", "aten::tan", "aten::tan"]
    assert names(seen["sin"]) == ["aten::sin"] and seen["raised"] == "sin"
    assert names(seen["cos"])[:3] == ["aten::cos", "aten::neg", "aten::log"]


class SlowFirstWorker(torch.utils.data.Dataset):
    def __init__(self, delay):
        self.delay = delay

    def __len__(self):
        return 4

    def __getitem__(self, i):
        time.sleep(self.delay * (i == 0))
        return torch.ones(2), torch.ones(2).to_sparse()


@pytest.mark.parametrize("output", ["run.trace", "run.txt"])
def test_indexes_do_not_depend_on_when_workers_deliver(output):
    def indexes(delay, folder):
        torch.manual_seed(0)
        path = Path(folder) / output
        with st.simple_trace(output=path):
            for dense, _ in torch.utils.data.DataLoader(
                SlowFirstWorker(delay), None, num_workers=2
            ):
                dense.neg()
        if output.endswith(".txt"):
            return [(call.index, call.op) for call in parse(path.read_text())]
        return [(call["index"], call["op"]) for call in st.load(path) if call["pid"] == os.getpid()]

    early, late = indexes(0, "early"), indexes(0.3, "late")
    assert early == late and [op for _, op in early].count("aten::neg") == 4
    assert [index for index, _ in early] == list(range(len(early)))


def test_a_fork_waits_for_pool_threads_that_were_traced():
    script = """
        import os, signal, torch, torch_simple_trace as st
        signal.alarm(30)
        torch.set_num_threads(2)
        x = torch.ones(4, 4, 16, 8, requires_grad=True)
        with st.simple_trace(norms=True, output="run.trace"):
            attended = torch.nn.functional.scaled_dot_product_attention(x, x, x)
            attended.sum().backward()  # its kernel runs ops on the pool
            torch.ones(1 << 22).neg()  # the tracer reads this on the pool
            if os.fork() == 0:
                os._exit(0)
        print(len({call["tid"] for call in st.load("run.trace")}), os.wait()[1])
    """
    assert python(script, warm="torch").stdout == "2 0\n"
