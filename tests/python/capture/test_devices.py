"""Accelerators other than CUDA, on a backend whose work completes late."""

import json
import re

import pytest
import torch
import torch_simple_trace as st
from harness import (
    LATE_DEVICE,
    PROGRAMS,
    command,
    messages,
    parse,
    python,
    python_file,
    python_with_late_device,
)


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


@pytest.mark.quick
def test_statistics_on_a_device_equal_the_cpus():
    assert_pairs_agree(python_with_late_device("from device_values import *; show_on_both('late')"))


@pytest.mark.quick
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
        warm=None,
    )
    last = parse(done.stdout)[-1]
    assert (last.op, last.results) == ("late::fail_later", "raised: device-side assert triggered")
    assert "RuntimeError: device-side assert triggered" in done.stderr


@pytest.mark.quick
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


def outputs(op):
    return [c["outputs"][0] for c in st.load("run.trace") if c["op"] == op and c["depth"] == 0]


@pytest.mark.quick
def test_a_large_tensor_takes_a_few_launches_and_a_small_one_takes_none():
    done = python_with_late_device("""
        for size in 100, 3_000_000:
            x = torch.ones(size).to("late")
            for options in {"nan": True}, {"norms": True, "output": "run.trace"}:
                with st.simple_trace(**options):
                    x.neg()
                    before = backend.late_kernels()
                    x.neg()
                    print(backend.late_kernels() - before - 1)
    """)
    assert done.stdout.split() == ["0", "0", "4", "4"]
    assert outputs("aten::neg")[-1]["norm"] == pytest.approx(3e6**0.5, rel=1e-3)


def test_integers_are_exact_and_need_no_float64():
    python_with_late_device("""
        backend.late_set_has_float64(False)
        tops = {torch.int32: 2**31 - 1, torch.int64: 2**53, torch.uint64: 2**63 + 2**11}
        with st.simple_trace(norms=True, output="run.trace"):
            for dtype, top in tops.items():
                for size in 2, 50_000:
                    torch.tensor([2**24 + 1, top] * size, dtype=dtype).to("late")
    """)
    found = [(out["min"], out["max"]) for out in outputs("aten::to.dtype_layout")]
    assert found == [(2**24 + 1, top) for top in (2**31 - 1, 2**53, 2**63 + 2**11) for _ in "ab"]
    assert outputs("aten::to.dtype_layout")[-1]["mean"] == pytest.approx(2.0**62, rel=1e-3)


def test_a_float64_tensor_that_cannot_be_read_is_reported_and_the_rest_is_checked():
    done = python_with_late_device(
        """
        backend.late_set_has_float64(False)
        x = torch.zeros(50_000, dtype=torch.float64).to("late").float()
        x.log().sum().item()
        """,
        trace="nan,output=run.trace",
    )
    gap, finding = messages(done)
    assert (
        "on late:0 have no statistics" in gap and "fp64" in gap and "made by aten::log" in finding
    )
    (gap,) = json.loads(command("nan", "run.trace", "--json", check=False).stdout)["no_figures"]
    assert (gap["device"], gap["reason"], gap["tensors"]) == ("late:0", "unreadable", 1)


def test_a_large_tensor_that_is_not_finite_is_counted_from_the_second_time():
    python_with_late_device("""
        x = torch.ones(50_000)
        x[:3] = torch.tensor([0, 0, -1])
        x = x.to("late")
        with st.simple_trace(norms=True, output="run.trace"):
            for _ in range(2):
                x.log().sum().item()
    """)
    first, second = outputs("aten::log")
    assert (first["uncounted"], first["nan"], first["norm"]) == (True, 1, None)
    assert (second["nan"], second["neginf"], second["norm"], "uncounted" in second) == (
        1,
        2,
        0,
        False,
    )
    report = command("nan", "run.trace", check=False).stdout
    assert report.startswith("NaN was made by aten::log") and "nan>=1" in report


@pytest.mark.quick
def test_a_copy_to_the_host_is_not_read_before_it_arrives():
    done = python_with_late_device(
        """
        y = torch.zeros(4).to("late").log().to("cpu", non_blocking=True)
        y.view(2, 2).numpy()
        torch.ones(1).to("late").item()
        y.tolist()
        """,
        trace="nan,output=stdout",
    )
    # The test backend fills the buffer with 77 until the copy arrives.
    assert "77" not in re.findall(r"max=(\S+)", done.stdout)
    assert len(messages(done)) == 1 and "Inf was made by aten::log" in done.stderr


@pytest.mark.parametrize(
    "use", ["torch.zeros_like(buffer)", "torch.ones_like(buffer)", "buffer[:]"]
)
def test_a_buffer_that_a_collective_is_filling_is_not_read(use):
    done = python_with_late_device(
        f"""
        library = torch.library.Library("c10d", "FRAGMENT")
        library.define("irecv_(Tensor[] tensors) -> ()")
        library.impl("irecv_", lambda tensors: None, "PrivateUse1")
        buffer = torch.ones(4).to("late")
        torch.ops.c10d.irecv_([buffer])
        {use}
        with st.no_trace():
            buffer.copy_(torch.full((4,), float("nan")))
        buffer.mul(2).sum().item()
        """,
        trace="nan",
    )
    (heading,) = messages(done)
    assert "NaN came from another rank through c10d::irecv_" in heading


@pytest.mark.parametrize("size", [4, 50_000])
def test_a_write_through_a_pointer_is_not_blamed_on_an_op(size):
    done = python_with_late_device(
        f"""
        import ctypes

        def kernel(tensor):
            numbers = (ctypes.c_float * len(tensor)).from_address(tensor.data_ptr() & ~(1 << 54))
            numbers[:] = [float("nan")] + [1] * (len(tensor) - 1)
            return tensor

        x = torch.ones({size}).to("late")
        zeros = torch.zeros({size}).to("late")
        del zeros  # so that the next allocation is unlikely to hold a NaN
        kernel(torch.empty_like(x)).sin().sum().item()
        kernel(x * 2).log().sum().item()
        """,
        trace="nan",
    )
    between = r"outside the dispatcher, between (aten::\w+)\S* \S+ and (aten::\w+)"
    found = re.findall(between, done.stderr)
    assert found == [("aten::empty_like", "aten::sin"), ("aten::mul", "aten::log")]


def test_ddps_last_copy_is_backward_when_it_runs_on_a_devices_thread():
    python_file(PROGRAMS / "ddp_ending_on_a_device.py", env=LATE_DEVICE, warm="compiler")
    found = json.loads(command("nan", "run.rank1.trace", "--json", check=False).stdout)
    assert (found["kind"], found["harm"]) == ("received", "reaches a parameter")
    calls = [call for call in st.load("run.rank1.trace") if call["depth"] == 0]
    last_copy = [call for call in calls if call["op"] == "aten::copy_"][-1]
    assert last_copy["phase"] == "backward" and last_copy["tid"] != last_copy["pid"]


def test_a_device_can_be_compared_with_the_cpu_although_its_views_are_not_read():
    python_with_late_device("""
        x = torch.randn(6, 8)
        for name, device, first, scale in (
            ("cpu", "cpu", 1, 2), ("same", "late", 1, 2),
            ("scaled", "late", 1, 3), ("cut", "late", 2, 2)
        ):
            y = x.to(device)
            with st.simple_trace(hashes=True, norms=True, output=f"{name}.trace"):
                y.neg().t()[first : first + 3].mul(scale).sum().item()
    """)
    assert command("diff", "cpu.trace", "same.trace").stdout.startswith("No difference.")
    for a in "cpu", "same":
        for b, op in ("scaled", "aten::mul.Tensor"), ("cut", "aten::slice.Tensor"):
            done = command("diff", f"{a}.trace", f"{b}.trace", "--json", check=False)
            first = json.loads(done.stdout)["first_difference"]
            assert (first["kind"], first["a"]["op"], first["equal_inputs"]) == (
                "argument",
                op,
                True,
            )
