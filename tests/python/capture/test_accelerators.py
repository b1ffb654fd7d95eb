"""What CUDA has, on any accelerator: graphs, autocast, few submissions, and waits that end."""

import re

import pytest
import torch
import torch_simple_trace as st
from dumps import DOES_NOT_RECUR, dumps, load, replay
from harness import command, messages, parse, python_with_late_device


def on_device(code, **options):
    """Runs it on a device with no float64, like Intel's Arc."""
    return python_with_late_device(
        f"backend.late_set_has_float64(False)\nif True:{code}", **options
    )


@pytest.mark.skipif(not hasattr(torch.accelerator, "Graph"), reason="this torch has no such graph")
@pytest.mark.parametrize("stream_tells", [True, False])
def test_a_capture_gets_nothing_added_and_its_replay_is_named(stream_tells):
    done = on_device(f"""
        backend.late_set_tells_of_captures({stream_tells})
        x, graph = torch.ones(50_000).to("late"), torch.accelerator.Graph()
        start = backend.late_submissions()
        x.sqrt()
        untraced = backend.late_submissions() - start
        with st.simple_trace(norms=True, sync=True, output="run.trace"):
            before = backend.late_submissions()
            graph.capture_begin()
            y = x.sqrt()
            graph.capture_end()
            print(backend.late_submissions() - before - untraced)
            x.neg_()
            graph.replay()
            y.sum().item()
    """)
    assert done.stdout.split() == ["0"]
    [message] = messages(done)
    assert "captured into a graph" in message
    report = command("nan", "run.trace", check=False).stdout
    assert "a graph was replayed before: late::graph_replay at script.py:16" in report


@pytest.mark.skipif(not hasattr(torch.xpu, "XPUGraph"), reason="this torch has no such graph")
def test_the_graphs_of_xpu_are_followed_too():
    done = on_device("""
        class Driver:
            capture_begin = lambda self, **options: backend.late_set_capturing(True)
            capture_end = lambda self: backend.late_set_capturing(False)
            replay = lambda self: None

        # This torch has no XPU, so the class's base is only a placeholder.
        for name in "capture_begin", "capture_end", "replay":
            setattr(torch.xpu.XPUGraph.__base__, name, getattr(Driver, name))
        backend.late_set_tells_of_captures(False)
        x, graph = torch.ones(4).to("late"), object.__new__(torch.xpu.XPUGraph)
        with st.simple_trace(norms=True, depth=1):
            graph.capture_begin()
            x.neg()
            graph.capture_end()
            graph.replay()
            x.neg()
    """)
    captured, replay, after = parse(done.stdout, filtered=True)
    assert (replay.op, replay.kernel) == ("xpu::graph_replay", "XPUGraph")
    assert "norm=" not in captured.results and "norm=2" in after.results


def test_a_dump_keeps_the_devices_autocast():
    on_device("""
        def in_bfloat16(a, b):
            with torch.autocast("late", enabled=False):
                return a.bfloat16().mm(b.bfloat16())

        torch.late.get_amp_supported_dtype = lambda: [torch.bfloat16]
        others, library = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
        others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
        library.impl("mm", in_bfloat16, "AutocastPrivateUse1")
        x = torch.ones(2, 2).to("late")
        with st.simple_trace(dump="dumps", at="0"), torch.autocast("late", torch.bfloat16):
            x.mm(x)
    """)
    [dump] = dumps()
    context = load(dump, "context.pt")
    assert (context["autocast_device"], context["autocast_dtype"]) == ("late", torch.bfloat16)
    assert "bfloat16" in replay(dump, "cpu", status=DOES_NOT_RECUR)


@pytest.mark.quick
def test_a_foreach_op_takes_a_few_submissions_and_its_statistics_are_the_cpus():
    done = on_device("""
        torch.manual_seed(0)
        sizes = [(3,), (4096, 2), *((5000 + 611 * i,) for i in range(148))]
        dtypes = [torch.float32, torch.bfloat16] * 75
        tensors = [(torch.randn(size) + 1).to(dtype) for size, dtype in zip(sizes, dtypes)]
        tensors[70][5], tensors[71][-1] = float("nan"), float("inf")
        for device in "cpu", "late":
            there = [tensor.to(device, copy=True) for tensor in tensors]
            with st.simple_trace(norms=True, output=f"{device}.trace"):
                torch._foreach_neg_(there)
        for tracing in st.no_trace(), st.simple_trace(check=True):
            with tracing:
                torch._foreach_neg_(there)
                before = backend.late_submissions()
                torch._foreach_neg_(there)
                print(backend.late_submissions() - before)
    """)
    untraced, traced = map(int, done.stdout.split())
    assert traced - untraced == 12  # four for each dtype, and four to send them
    expected, actual = (
        next(call for call in st.load(path) if call["depth"] == 0)["outputs"][0]
        for path in ("cpu.trace", "late.trace")
    )
    assert actual.pop(70)["nan"] == expected.pop(70)["nan"] == 1
    for on_cpu, on_late in zip(expected, actual, strict=True):
        for name in "min", "max", "nan", "posinf", "neginf":
            assert on_late[name] == on_cpu[name]
        for name in "norm", "mean":
            assert on_late[name] == pytest.approx(on_cpu[name], rel=1e-4)


CASTS = """
    x = torch.linspace(1, 2, 50_000).to("late")
    with st.simple_trace(nan=True):
        {}
"""


def test_a_cast_that_keeps_the_range_is_not_read():
    code = """x = x.neg()
        for dtype in torch.bfloat16, torch.float32, torch.float16, torch.float32:
            before = backend.late_submissions()
            y = x.to(dtype)
            print(backend.late_submissions() - before - 1)
            x = y.neg()"""
    assert [int(n) > 0 for n in on_device(CASTS.format(code)).stdout.split()] == [0, 0, 1, 0]


@pytest.mark.parametrize(
    ("code", "heading"),
    [
        ("x.neg().sqrt().bfloat16().neg().sum().item()", "NaN was made by aten::sqrt"),
        ("(x * 1.7e38).bfloat16().neg().sum().item()", "Inf was made by aten::_to_copy"),
        ("(x * 1e38).bfloat16().float().mul(3).max().item()", "Inf was made by aten::mul"),
        (
            "y = x.neg(); st.no_trace()(y.div_)(0); y.bfloat16().neg().sum().item()",
            "outside the dispatcher, between aten::neg (#0) and aten::_to_copy",
        ),
        (
            "y = x.neg(); st.no_trace()(y.data.div_)(0); y.bfloat16().sin().sum().item()",
            "outside the dispatcher, between aten::neg (#0) and aten::sin",
        ),
    ],
)
def test_the_origin_is_found_across_such_a_cast(code, heading):
    assert heading in messages(on_device(CASTS.format(code)))[0]


def test_random_programs_have_the_same_findings_whether_or_not_their_casts_are_read():
    # With an output, every result is read.
    done = on_device("""
        import random, sys

        casts = [torch.Tensor.bfloat16, torch.Tensor.float, torch.Tensor.half, torch.Tensor.clone]
        others = [torch.log, torch.exp, torch.neg, torch.Tensor.neg_, torch.Tensor.t, torch.square]
        others += [lambda x: x * 1.7e38, lambda x: x - x, lambda x: x[1:], torch.nan_to_num]
        start = torch.linspace(1, 2, 40).view(8, 5).to("late")
        for options in {}, {"output": "run.trace"}:
            draw = random.Random(0)
            for _ in range(150):
                with st.simple_trace(nan=True, **options):
                    x = start.neg().neg()
                    for _ in range(4):
                        x = draw.choice(casts)(draw.choice(others)(x))
                    x.float().sum().item()
            print("simple-trace: end", file=sys.stderr)
    """)
    inferred, read, _ = re.sub(r" \(#\d+\)", "", "\n".join(messages(done))).split(
        "simple-trace: end"
    )
    assert inferred.strip() == read.strip() and inferred.count("made by") > 50


WAITING = {
    "sync": {"sync": True, "output": "run.trace"},
    "text": {"norms": True, "output": "run.txt"},
    "stop": {"stop": "nan"},
}


@pytest.mark.parametrize("mode", WAITING)
def test_a_stream_that_awaits_later_work_is_not_awaited_for_ever(mode):
    done = on_device(f"""
        x = torch.ones(4).to("late")
        with st.simple_trace(**{WAITING[mode]}):
            backend.late_await_signal()
            for _ in range(50):
                x.neg_()
            backend.late_signal()
            print(x.sum().item())
    """)
    [message] = messages(done)
    assert done.stdout == "4.0\n" and "a stream of late:0 has not finished for 5 s" in message


@pytest.mark.parametrize("mode", WAITING)
@pytest.mark.parametrize("is_fused", [False, True])
def test_a_kernel_that_spins_on_signals_is_not_awaited_at_all(mode, is_fused):
    done = on_device(f"""
        import torch.distributed._symmetric_memory

        def spin(a, b, signals, pivot):
            result = a.neg()
            backend.late_await_signal()
            return result

        def gather_and_multiply(a, *others):
            product = torch.ops.symm_mem._async_input_mm(a, a, a, 0)
            with side:
                a.neg()
                backend.late_signal()
            return a, [product]

        library = torch.library.Library("symm_mem", "IMPL")
        library.impl("_async_input_mm", spin, "PrivateUse1")
        library.impl("fused_all_gather_matmul", gather_and_multiply, "PrivateUse1")
        x, side = torch.ones(4).to("late"), torch.Stream("late")
        work = torch.ops.symm_mem.fused_all_gather_matmul if {is_fused} else gather_and_multiply
        with st.simple_trace(**{WAITING[mode]}):
            print(work(x, [x], 0, "0")[1][0].sum().item())
    """)
    assert done.stdout == "-4.0\n" and messages(done) == []
