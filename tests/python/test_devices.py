"""Accelerators: a backend whose work completes late, and CUDA where there is a GPU."""

import re

import pytest
import torch
from harness import PROGRAMS, find, messages, parse, python, python_with_late_device

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def assert_pairs_agree(done):
    calls = parse(done.stdout, filtered=True)
    assert len(calls) == 26 and messages(done) == []
    for cpu, device in zip(calls[::2], calls[1::2], strict=True):
        expected, actual = (dict(re.findall(r"(\S+)=(\S+)", c.results)) for c in (cpu, device))
        assert "@cpu" not in device.results and actual.keys() == expected.keys()
        for name, value in expected.items():
            if name in ("norm", "mean"):
                assert float(actual[name]) == pytest.approx(float(value), rel=1e-3, abs=0)
            else:
                assert actual[name] == value


def test_figures_on_a_device_equal_the_cpus():
    assert_pairs_agree(python_with_late_device("from device_values import *; show_on_both('late')"))


def test_only_values_and_sync_wait_for_the_device():
    done = python_with_late_device("""
        x = torch.ones(4).to("late")
        for options in {"shapes": True}, {"sync": True}, {"norms": True}:
            before = backend.late_waits()
            with st.simple_trace(output="/dev/null", **options):
                x.neg()
            print(backend.late_waits() > before)
    """)
    assert done.stdout.split() == ["False", "True", "True"]


def test_sync_lands_an_asynchronous_error_on_its_op():
    done = python_with_late_device(
        """
        x = torch.ones(4).to("late")
        st.enable_simple_trace(sync=True)
        torch.ops.late.fail_later(x.neg())
        """,
        check=False,
    )
    last = parse(done.stdout)[-1]
    assert (last.op, last.results) == ("late::fail_later", "raised: device-side assert triggered")
    assert "RuntimeError: device-side assert triggered" in done.stderr


def test_a_fallback_to_the_cpu_is_marked():
    done = python_with_late_device("""
        x = torch.ones(2, 2).to("late")
        with st.simple_trace():
            x.neg().trace().cpu()
    """)
    marked = [call for call in parse(done.stdout) if call.results == "fell back to CPU"]
    assert [(call.op, call.kernel) for call in marked] == [("aten::trace", "PrivateUse1")]


@pytest.mark.skipif(
    not hasattr(torch.Stream, "is_capturing"), reason="this torch tells only of CUDA's captures"
)
def test_nothing_is_queued_or_awaited_during_capture():
    done = python_with_late_device("""
        x = torch.ones(4).to("late")
        backend.late_set_capturing(True)
        with st.simple_trace(norms=True, hashes=True, sync=True, depth=1):
            x.view(2, 2)
        assert backend.late_kernels() == backend.late_waits() == 0
    """)
    assert parse(done.stdout)[0].results == "f32[2,2]@late:0" and messages(done) == []


def test_tracing_initialises_no_device():
    python(
        "import torch; torch.ones(2).sum(); assert not torch.cuda.is_initialized()",
        trace="norms,hashes,sync",
    )


@needs_gpu
def test_figures_on_cuda_equal_the_cpus():
    code = "from device_values import *; show_on_both('cuda')"
    assert_pairs_agree(python(code, env={"PYTHONPATH": str(PROGRAMS)}))


@needs_gpu
def test_autograds_cuda_thread_counts_as_this_threads_work(traced):
    x = torch.ones(4, device="cuda", requires_grad=True)
    with traced(norms=True, this_thread=True) as calls:
        x.sin().sum().backward()
    assert find(calls, "aten::cos", "CUDA").tid != find(calls, "aten::sin", "CUDA").tid


@needs_gpu
def test_a_cuda_graph_can_be_captured_while_tracing(traced):
    x = torch.ones(4, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with traced(norms=True, sync=True) as calls, torch.cuda.graph(graph):
        y = x.neg()
    x.fill_(2)
    graph.replay()
    assert y.tolist() == [-2] * 4
    assert find(calls, "aten::neg", "CUDA").results == "f32[4]@cuda:0"
