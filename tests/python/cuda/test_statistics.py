"""The fused kernel gives the CPU's statistics."""

import json
import math
import random
import re
import threading

import pytest
import torch
import torch_simple_trace as st
from gpu import holding, needs_two_gpus, script
from harness import command, messages, without_ids

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOAT8 = [dtype for name, dtype in vars(torch).items() if name.startswith("float8_")]
DTYPES = [*FLOATS, *INTEGERS, *FLOAT8, torch.bool, torch.cfloat, torch.cdouble]

library = torch.library.Library("cuda_test", "FRAGMENT")
library.define("show(Tensor(a!)[] tensors) -> ()")
library.impl("show", lambda tensors: None, "CompositeExplicitAutograd")


def statistics_of(tensors, name="run.trace", hashes=True):
    """The statistics that are recorded for an op which claims to write to all the tensors."""
    with st.simple_trace(norms=True, hashes=hashes, output=name):
        torch.ops.cuda_test.show(tensors)
    return without_ids(st.load(name))[-1]["outputs"][0]


def assert_same(on_cpu, on_gpu, **options):
    expected, actual = statistics_of(on_cpu, **options), statistics_of(on_gpu, **options)
    for cpu, gpu in zip(expected, actual, strict=True):
        assert gpu.pop("device").startswith("cuda") and cpu.pop("device") == "cpu"
        largest = max(abs(cpu.get("min") or 0), abs(cpu.get("max") or 0))
        for name, slack in ("norm", 0), ("mean", 1e-6 * largest):
            if isinstance(cpu.get(name), float):
                assert gpu.pop(name) == pytest.approx(cpu.pop(name), rel=1e-5, abs=slack), cpu
        assert gpu == cpu


def random_bits(size, dtype):
    bits = torch.randint(256, (size * dtype.itemsize,), dtype=torch.uint8)
    return bits > 127 if dtype == torch.bool else bits.view(dtype)


def views_of(flat):
    x = flat[: 24 * 40 * 48].view(24, 40, 48)
    return [
        *(flat, flat[1:], flat[:7], flat[5], flat[:0], flat[::3], x.permute(2, 0, 1)),
        *(x.transpose(0, 1), x[:, :, 16:32], x[1::2, :, 3:8], x[:, :1].expand(-1, 9, -1)),
        flat.unfold(0, 16, 8),
    ]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_dtype_and_strides(dtype):
    torch.manual_seed(0)
    wild = random_bits(70_001, dtype)
    tame = (torch.randn(70_001) * 20).abs().to(dtype)
    for flat in wild, tame:
        for hashes in True, False:
            assert_same(views_of(flat), views_of(flat.cuda()), hashes=hashes)


@pytest.mark.parametrize("dtype", [*FLOAT8, torch.float16, torch.bfloat16, torch.int8], ids=str)
def test_each_bit_pattern_has_its_value(dtype):
    if dtype.itemsize == 1:
        patterns = torch.arange(256, dtype=torch.uint8)
    else:
        edges = [0, 1, 0x3FF, 0x400, 0x3C00, 0x7BFF, 0x7C00, 0x7C01, 0x7F7F, 0x7F80, 0x7FFF]
        patterns = torch.tensor(edges + [edge - 2**15 for edge in edges], dtype=torch.int16)
    assert_same(patterns.view(dtype).unbind(), patterns.view(dtype).cuda().unbind())


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(torch.float32, s) for s in (1e-42, 1e-25, 1e25)]
    + [(torch.float64, s) for s in (1e-320, 1e-200, 1e200, 1e305)],
)
def test_squares_neither_overflow_nor_underflow(dtype, scale):
    torch.manual_seed(0)
    x = (torch.randn(20_000, dtype=torch.float64) * scale).to(dtype)
    (found,) = statistics_of([x.cuda()])
    assert found["norm"] == pytest.approx(math.hypot(*x.tolist()), rel=1e-5, abs=0)
    assert (found["min"], found["max"]) == (x.min().item(), x.max().item())


def test_conjugated_negated_and_packed_tensors():
    torch.manual_seed(0)
    z, x = torch.randn(50, 7, dtype=torch.cfloat), torch.randn(300)

    def kinds(z, x):
        lazy = [z.conj(), z.conj()[0, 0], z.conj().t(), z.conj().imag, x._neg_view()]
        return [*lazy, x.view(torch.float4_e2m1fn_x2), x.view(torch.int32)._neg_view()]

    with torch._C._ExcludeDispatchKeyGuard(
        torch._C.DispatchKeySet(torch._C.DispatchKey.Conjugate).add(torch._C.DispatchKey.Negative)
    ):
        assert_same(kinds(z, x), kinds(z.cuda(), x.cuda()))


def test_a_list_too_long_for_one_launch():
    sizes = random.Random(0).choices([1, 5, 64, 1000, 9000], k=1300)
    flat = torch.randn(sum(sizes))
    assert_same(flat.split(sizes), flat.cuda().split(sizes))


def test_a_tensor_with_more_tasks_than_a_block_has_threads():
    x = torch.randn(3_000_001)
    x[-1], x[1234567] = math.inf, math.nan
    assert_same([x], [x.cuda()])
    assert statistics_of([x.cuda()]) == statistics_of([x.cuda()])


def test_zeros_need_no_launch_and_have_the_cpus_statistics(recorded):
    with recorded(norms=True, hashes=True) as calls:
        for size, dtype in (
            (5, torch.int8),
            (2048, torch.half),
            (70_001, torch.cfloat),
            (3000, None),
        ):
            for device in "cpu", "cuda":
                torch.zeros(size, dtype=dtype, device=device)
    found = [
        call["outputs"][0] | {"device": None, "id": None} for call in calls if call["depth"] == 0
    ]
    assert found[::2] == found[1::2] and len({each["hash"] for each in found}) == 4


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float32, torch.float64, torch.int32], ids=str
)
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.t(), lambda x: x[:, 1:]])
def test_a_cpu_run_can_be_diffed_against_a_gpu_run(dtype, view):
    """The distance is computed from sketches, so it matches only if the GPU's equal the CPU's."""
    torch.manual_seed(0)
    x = torch.randn(96, 200) * 100
    near = (x + torch.randn_like(x)).to(dtype)
    for name, tensor in ("a", x.to(dtype)), ("cpu", near), ("gpu", near.cuda()):
        statistics_of([view(tensor)], f"{name}.trace")
    assert command("diff", "cpu.trace", "gpu.trace").stdout.startswith("No difference.")
    cpu, gpu = (
        json.loads(command("diff", "a.trace", other, "--json", "--rtol=0", check=False).stdout)
        for other in ("cpu.trace", "gpu.trace")
    )
    distance = cpu["first_difference"]["distance"]
    assert gpu["first_difference"]["distance"] == pytest.approx(distance, rel=1e-3) and distance > 0


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize(
    "shape", [(3000, 1), (700, 13), (6, 5, 64), (9, 5000), (3, 70_003)], ids=str
)
@pytest.mark.parametrize("transposed", [False, True])
def test_the_rows_of_a_gpu_match_those_of_the_cpu(dtype, shape, transposed):
    torch.manual_seed(0)
    x = torch.randn(shape).to(dtype)
    wrong = torch.cat([x[:-1].double(), 100 + x[-1:].double()]).to(dtype)
    for name, tensor in ("cpu", x), ("gpu", x), ("wrong", wrong):
        parts = [tensor] if name == "cpu" else tensor.tensor_split([2])
        parts = [part.mT.contiguous().mT if transposed else part.clone() for part in parts]
        parts = parts if name == "cpu" else [part.cuda() for part in parts]
        with st.simple_trace(rows=True, output=f"{name}.trace"):
            for part in parts:
                torch.ops.cuda_test.show([part])
    assert command("diff", "cpu.trace", "gpu.trace").stdout.startswith("No difference")
    assert "rows that the other" in command("diff", "cpu.trace", "wrong.trace", check=False).stdout


def test_text_shows_a_copy_and_its_views_as_on_the_cpu(traced):
    x = torch.randint(-50, 50, (40, 30)).float()  # its sums are exact in any order
    with traced(norms=True, hashes=True, depth=1) as calls:
        x.clone().t()[1::2]
        x.cuda().t()[1::2]
    shown = [re.sub(r"@\S+", "", call.results) for call in calls]
    assert shown[:3] == shown[3:] and all("hash=" in each for each in shown)


def test_a_sparse_tensor(traced):
    dense = torch.tensor([[0.0, 3.0], [4.0, 0.0]])
    with traced(norms=True, hashes=True, depth=1) as calls:
        dense.to_sparse_csr().cuda()
    assert calls[1].results == calls[0].results.replace("cpu", "cuda:0")


def test_many_streams_and_threads_keep_their_statistics_apart(recorded):
    def copy(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                sources[number].to("cuda", non_blocking=True)

    sources = [torch.full((30_000,), float(number)).pin_memory() for number in range(24)]
    with recorded(norms=True) as calls:
        threads = [threading.Thread(target=copy, args=[number]) for number in range(24)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    means = [call["outputs"][0]["mean"] for call in calls if call["op"] == "aten::_to_copy"]
    assert sorted(means) == [number for number in range(24) for _ in range(3)]


@needs_two_gpus
def test_one_op_on_two_devices():
    x = torch.randn(5000)
    assert_same([x, x[1:], x[2:]], [x.to("cuda:1"), x.to("cuda:0")[1:], x.to("cuda:1")[2:]])


def test_more_ops_than_the_result_ring_holds(recorded):
    parts = holding(torch.arange(1000.0)).unbind()
    with recorded(norms=True) as calls:
        for _ in range(30):
            torch.ops.cuda_test.show(parts)
    assert all([each["max"] for each in c["outputs"][0]] == list(range(1000)) for c in calls)


def test_the_compiled_kernel_is_cached_and_a_damaged_copy_is_replaced(tmp_path):
    cache = tmp_path / "cache ü" / "torch-simple-trace"
    code = f"""
        import os
        with st.simple_trace(norms=True, depth=1):
            os.environ["XDG_CACHE_HOME"] = {str(cache.parent)!r}
            torch.ones(4).cuda()
    """
    script(code, warm="torch")
    (file,) = cache.iterdir()
    whole, written = file.read_bytes(), file.stat().st_mtime_ns
    script(code, warm="torch")
    assert file.stat().st_mtime_ns == written
    file.write_bytes(whole[:999])
    done = script(code, warm="torch")
    assert "@cuda:0 norm=2" in done.stdout and messages(done) == []
    assert file.stat().st_size == len(whole)
