"""The tracer makes no CUDA call when one would harm the program, and says what it missed."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
import torch_simple_trace as st
from gpu import needs_two_gpus, only_simulated, script
from harness import command, find, is_all_clear, messages, parse, python


@pytest.fixture(params=["kernel", "torch ops"])
def reader(request, tmp_path):
    """The environment for a process that has NVRTC, or one in which it fails."""
    if request.param == "kernel":
        return {}
    return without(tmp_path, "int nvrtcVersion() { return 1; }")


def without(folder, function):
    compiler = "cc", "-shared", "-x", "c", "-", "-o", folder / "broken.so"
    subprocess.run(compiler, input=function, text=True, check=True)
    return {"LD_PRELOAD": f"{folder / 'broken.so'} {os.environ.get('LD_PRELOAD', '')}"}


def test_forked_workers_and_exit(reader):
    done = script(
        """
        import os
        from torch.utils.data import DataLoader, TensorDataset

        model = torch.nn.Linear(4, 4).cuda()
        rows = TensorDataset(torch.ones(8, 4))
        for epoch in range(2):
            for (x,) in DataLoader(rows, 4, num_workers=1, multiprocessing_context="fork"):
                model(x.cuda()).sum().backward()
        last = x.cuda()
        if os.fork() == 0:
            with st.simple_trace(norms=True, sync=True, output="child.txt"):
                last.view(-1)
            os._exit(0)
        assert os.wait()[1] == 0
        x.cuda()
        """,
        trace="nan,output=run.trace",
        env=reader,
    )
    assert sum("forked process" in message for message in messages(done)) == 1
    assert len(messages(done)) == 1 + bool(reader)
    assert ("statistics come from torch's own ops" in done.stderr) == bool(reader)
    assert parse(Path("child.txt").read_text())[0].results == "f32[16]@cuda:0"


def test_statistics_that_are_pending_at_exit_are_kept():
    script("torch.ones(4).cuda()", trace="norms,output=run.trace")
    assert [c for c in st.load("run.trace") if c["depth"] == 0][-1]["outputs"][0]["norm"] == 2


def test_a_child_that_is_the_first_to_use_cuda_gets_statistics():
    # Not through script(), whose prelude asks CUDA for its devices.
    done = python(
        """
        import os, torch
        if os.fork() == 0:
            torch.ones(4).cuda()
        else:
            assert os.wait()[1] == 0
        """,
        trace="norms,depth=1",
    )
    assert "@cuda:0 norm=2" in done.stdout and messages(done) == []


@only_simulated
def test_resetting_the_device_does_not_crash_the_tracer():
    done = script(
        """
        import os, time
        gpu.cuda.simulated_gpu_set_delay(60_000_000)
        torch.ones(4).cuda()
        gpu.cuda.cudaDeviceReset()
        time.sleep(0.01)
        torch.ones(1)
        os._exit(0)
        """,
        trace="nan",
    )
    assert "had not delivered them" in done.stderr


def test_captures_are_not_spoilt(reader):
    done = script(
        """
        import threading

        def elsewhere():
            torch.ones(2) + 1
            with torch.cuda.stream(other):
                torch.neg(spare, out=spare)

        x, spare = torch.ones(4).cuda(), torch.ones(4).cuda()
        stream, other = torch.cuda.Stream(), torch.cuda.Stream()
        with torch.cuda.stream(stream):
            x.neg()
        torch.cuda.synchronize()
        waiting = {"norms": True, "sync": True, "output": "a.txt"}
        for options, ops in ({"nan": True}, 4200), (waiting, 3):
            with st.simple_trace(**options):
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, stream=stream):
                    thread = threading.Thread(target=elsewhere)  # the tracer's first use of the GPU
                    thread.start(), thread.join()
                    for _ in range(ops):
                        y = x.neg()
                graph.replay()
                x.neg()
        torch.ones(1000).pin_memory()
        """,
        env=reader,
    )
    assert sum("captured into a graph" in message for message in messages(done)) == 2
    assert len(messages(done)) == 2 + bool(reader)


def test_a_replay_is_one_line_and_is_named_when_a_nan_follows():
    source, target = torch.ones(4).cuda(), torch.ones(4).cuda()
    graph = torch.cuda.CUDAGraph()
    with st.simple_trace(norms=True, output="run.trace"):
        with torch.cuda.graph(graph):
            target.copy_(source)
            torch.rand(4, device="cuda")
        source.copy_(torch.tensor([1, 2, float("nan"), 4]))
        graph.replay()
        target.cpu().sum().item()
    lines = command("show", "run.trace").stdout.splitlines()
    first, second = (number for number, line in enumerate(lines) if "cuda::graph_replay" in line)
    assert second == first + 1
    report = command("nan", "run.trace", check=False).stdout
    assert re.match(r"NaN was written by code outside the dispatcher, between aten::copy_", report)
    assert re.search(r"cause .*cuda::graph_replay at test_bad_moments.py", report)


def test_a_device_side_assert_keeps_the_evidence_and_advises_sync(reader):
    done = script(
        """
        x = torch.tensor([1.0, float("nan")]).cuda()
        gpu.index_out_of_range(x).cos()
        try:
            x.sum().item()
        finally:
            x.view(2, 1)
        """,
        trace="nan,output=run.trace",
        env=reader,
        check=False,
    )
    assert "device-side assert triggered" in done.stderr and "tracing stopped" not in done.stderr
    assert "with the option sync" in done.stderr and "NaN was already in the data" in done.stderr
    summary = command("summary", "run.trace").stdout
    assert re.match(r"Raised: aten::.*\n  error .*device-side assert.*\n  advice .*sync", summary)
    assert re.search(r"the device failed. The first is at #\d+, aten::index_select", summary)
    found = json.loads(command("nan", "run.trace", "--json", check=False).stdout)
    assert found["harm_at"]["op"] == "aten::index_select"


def test_with_sync_the_guilty_op_raises():
    code = "gpu.index_out_of_range(torch.ones(2).cuda()).cos()"
    done = script(code, trace="norms,sync,output=run.trace", check=False, warm="torch")
    summary = command("summary", "run.trace").stdout
    assert "aten::index_select" in summary.splitlines()[0] and "advice" not in summary
    assert "with the option sync" not in done.stderr


def test_text_goes_on_to_the_op_that_raises():
    code = "gpu.index_out_of_range(torch.ones(2).cuda()).cos()"
    done = script(code, trace="norms,depth=1", check=False, warm="torch")
    assert "raised: CUDA error" in find(parse(done.stdout, filtered=True), "aten::cos").results


@only_simulated
def test_a_full_gpu_is_left_alone_and_every_report_says_so():
    done = script(
        """
        x, y = torch.ones(1 << 20).cuda(), torch.ones(1 << 20).cuda()
        for full, name in (True, "run"), (False, "later"):
            gpu.cuda.simulated_gpu_set_out_of_memory(full)
            tracing = st.simple_trace(norms=True, hashes=True, output=f"{name}.trace")
            with tracing, gpu.counted() as counts:
                for _ in range(5):
                    y.copy_(x)
            print(counts["allocations"])
        print(torch.cuda.memory_stats()["num_ooms"], torch.cuda.memory_stats()["num_alloc_retries"])
    """,
        warm="torch",
    )
    assert done.stdout.split() == ["1", "2", "0", "0"]
    (message,) = messages(done)
    assert "on cuda:0 have no statistics" in message and "no memory" in message
    gap = "5 tensors on cuda:0 have no statistics: the device had no memory"
    for words in ["nan"], ["diff", "later.trace"]:
        for flags in [], ["--json"]:
            verdict = command(*words, "run.trace", *flags, check=False)
            assert verdict.returncode == 3 and gap in verdict.stdout
    assert gap in command("summary", "run.trace").stdout
    assert (
        gap in command("show", "run.trace").stderr and gap in command("export", "run.trace").stderr
    )
    command("report", "run.trace", "-o", "page.html")
    assert gap in Path("page.html").read_text()
    with pytest.warns(match=gap):
        list(st.load("run.trace"))
    assert is_all_clear("nan", "later.trace")


@only_simulated
def test_the_wait_at_the_end_is_bounded():
    done = script(
        """
        gpu.cuda.simulated_gpu_set_delay(2_000_000_000)
        torch.empty(4, device="cuda").neg().neg()
        """,
        trace="norms,output=run.trace",
    )
    assert "had not delivered them" in done.stderr
    assert "2 tensors on cuda:0 have no statistics" in command("summary", "run.trace").stdout


@only_simulated
def test_where_cuda_is_out_of_reach_there_is_a_message(tmp_path):
    broken = without(tmp_path, "int aoti_torch_get_current_cuda_stream() { return 1; }")
    done = script("torch.ones(4).cuda()", trace="nan", env=broken)
    assert "on cuda:0 have no statistics" in done.stderr


@needs_two_gpus
def test_only_the_programs_own_device_gets_a_context(reader):
    script(
        """
        torch.ones(4, device="cuda:1", requires_grad=True).neg().sum().backward()
        with st.simple_trace(norms=True, hashes=True, sync=True):
            torch.ones(4, device="cuda:1").neg()
        assert torch._C._cuda_hasPrimaryContext(1) and not torch._C._cuda_hasPrimaryContext(0)
        """,
        trace="nan",
        env=reader,
    )


@only_simulated
def test_an_error_that_leaves_the_device_at_work_loses_nothing_and_mixes_nothing_up(reader):
    script(
        """
        def fail(x):
            raise RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED")

        library = torch.library.Library("vendor", "DEF")
        library.define("convolve(Tensor x) -> ()")
        library.impl("convolve", fail, "CUDA")
        sources = [torch.full((4,), number).cuda() for number in (1.0, 2.0, 3.0)]
        target = torch.ones(4).cuda()
        with st.simple_trace(norms=True, output="run.trace"), gpu.work_waits_to_be_asked_for():
            for source in sources:
                target.copy_(source)
                try:
                    torch.ops.vendor.convolve(target)
                except RuntimeError:
                    pass
        """,
        env=reader,
    )
    copies = [call for call in st.load("run.trace") if call["op"] == "aten::copy_"]
    assert [call["outputs"][0]["max"] for call in copies] == [1, 2, 3]


@only_simulated
@pytest.mark.parametrize("options", [{"check": True}, {"norms": True, "output": "run.trace"}])
def test_a_stream_that_waits_for_another_thread_does_not_hold_that_thread_up(options):
    # The other thread runs its op once the first has gone as far ahead as the tracer lets it.
    done = script(f"""
        import ctypes, threading, time

        released, queued = threading.Event(), [0]
        hold = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: released.wait() and None)
        stuck, free = torch.cuda.Stream(), torch.cuda.Stream()
        x, y = torch.ones(4).cuda(), torch.ones(4).cuda()

        def release():
            before = 0
            while before == 0 or before != queued[0]:
                before = queued[0]
                time.sleep(0.5)
            with torch.cuda.stream(free):
                y.neg_()
            print(before == queued[0] < 7000)
            released.set()

        gpu.cuda.simulated_gpu_set_delay(0)
        with st.simple_trace(**{options}), torch.cuda.stream(stuck):
            x.neg_()
            thread = threading.Thread(target=release)
            thread.start()
            gpu.cuda.cudaLaunchHostFunc(ctypes.c_void_p(stuck.cuda_stream), hold, None)
            for queued[0] in range(1, 7001):
                x.neg_()
            thread.join()
            torch.cuda.synchronize()
    """)
    assert done.stdout == "True\n" and messages(done) == []
