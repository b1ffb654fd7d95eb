"""Norms and hashes, on every kind of tensor."""

import math

import numpy as np
import pytest
import torch
from harness import PROGRAMS, find, parse, python_file

pytestmark = pytest.mark.quick

FLOAT8 = [dtype for name, dtype in vars(torch).items() if name.startswith("float8_")]
INTEGERS = [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.fixture
def shown(traced):
    def call_that_returns(tensor):
        with traced(norms=True, hashes=True, depth=1) as calls:
            torch.ops.aten.detach(tensor)
        return calls[0]

    return call_that_returns


def assert_summarises(call, tensor):
    numbers = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    numbers = numbers.double()
    finite = numbers[numbers.isfinite()]
    for name in "norm", "min", "max":
        expected = getattr(finite, name)().item()
        assert float(call.statistic(name)) == pytest.approx(expected, rel=1e-4)
    slack = 1e-5 * finite.abs().mean().item()
    assert float(call.statistic("mean")) == pytest.approx(finite.mean().item(), rel=1e-4, abs=slack)
    counts = {"nan": numbers.isnan(), "+inf": numbers == math.inf, "-inf": numbers == -math.inf}
    for name, mask in counts.items():
        count = int(call.statistic(name)) if f" {name}=" in call.results else 0
        assert count == mask.sum()


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, torch.bool, torch.cfloat, torch.cdouble])
def test_norms_match_torch(shown, dtype):
    torch.manual_seed(0)
    x = torch.randn(30, 50, 7, dtype=dtype if dtype.is_complex else None) * 20
    if dtype.is_floating_point:
        x[3, 2, :5] = torch.tensor([math.nan, math.inf, -math.inf, -math.inf, 6e4])
    x = (x if dtype.is_signed else x.abs()).to(dtype)
    for view in x, x.permute(2, 0, 1), x[1::2, :, :5], x[:, :1].expand(-1, 9, -1), x.conj():
        call = shown(view)
        assert_summarises(call, view)
        assert call.statistic("hash") == shown(view.resolve_conj().contiguous()).statistic("hash")


@pytest.mark.parametrize("dtype", FLOAT8)
def test_every_float8_pattern_has_its_value(traced, dtype):
    patterns = torch.arange(256, dtype=torch.uint8).view(dtype)
    with traced(norms=True, depth=1) as calls:
        for i in range(256):
            patterns[i]
    for call, value in zip(calls, patterns.float().tolist(), strict=True):
        if math.isfinite(value):
            assert float(call.statistic("max")) == pytest.approx(value, rel=1e-4, abs=0)
        else:
            assert call.results.endswith(" nan=1" if math.isnan(value) else f" {value:+}=1")


def test_hashes_tell_a_permutation_and_a_negation(shown):
    x = torch.arange(6.0)
    hashes = [shown(t).statistic("hash") for t in (x, x.flip(0), -x, x._neg_view())]
    assert len(set(hashes[:3])) == 3 and hashes[2] == hashes[3]


def test_the_number_of_threads_changes_no_figure(shown):
    x = torch.randn(1000, 1001)
    before = torch.get_num_threads()
    lines = set()
    for threads in 1, 2, 5, before:
        torch.set_num_threads(threads)
        lines.add(shown(x).results)
    assert len(lines) == 1
    assert_summarises(shown(x), x)


def test_written_arguments_are_results(traced):
    tensors = [torch.zeros(4), torch.zeros(9)]
    norm = torch.nn.BatchNorm1d(2)
    with traced(norms=True) as calls:
        torch._foreach_add_(tensors, 1)
        norm(torch.ones(3, 2))
    assert find(calls, "aten::_foreach_add_.Scalar").results == (
        "self=[f32[4]@cpu norm=2 min=1 max=1 mean=1, f32[9]@cpu norm=3 min=1 max=1 mean=1]"
    )
    assert "max=0.1 " in find(calls, "aten::native_batch_norm").results


def test_uninitialised_memory_is_not_summarised(traced):
    model = torch.nn.TransformerEncoderLayer(8, 2, 16)
    torch.use_deterministic_algorithms(True)  # fills new memory with NaN
    try:
        with traced(norms=True) as calls:
            torch.empty(4, 4)[1].fill_(1)
            model(torch.ones(3, 2, 8)).sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)
    assert [
        call.op for call in calls if "nan=" in call.results and "nan" not in call.arguments
    ] == []
    assert find([c for c in calls if c.depth == 0], "aten::fill_.Scalar").statistic("norm") == "2"


def test_writes_behind_torchs_back_are_seen(traced):
    array = np.zeros(4, dtype=np.float32)
    x = torch.from_numpy(array)
    with traced(norms=True, depth=1) as calls:
        x.view(2, 2)
        array += 1
        x.view(2, 2)
    assert [call.statistic("norm") for call in calls] == ["0", "2"]


@pytest.mark.parametrize(
    ("form", "convert"),
    [
        ("sparse_coo", torch.Tensor.to_sparse),
        ("sparse_csr", torch.Tensor.to_sparse_csr),
        ("sparse_bsc", lambda x: x.to_sparse_bsc((1, 1))),
        ("mkldnn", torch.Tensor.to_mkldnn),
        ("quantized", lambda x: torch.quantize_per_tensor(x, 0.5, 3, torch.quint8)),
    ],
)
def test_other_layouts_have_their_dense_values(traced, form, convert):
    dense = torch.tensor([[0.0, 3.0], [4.0, 0.0]])
    tensor = convert(dense)
    with traced(norms=True, hashes=True, depth=1) as calls:
        tensor.clone()
    assert f"[2,2]@cpu {form} " in calls[0].results
    assert_summarises(calls[0], dense)


def test_nested_tensors_have_ragged_sizes(traced):
    rows = [torch.ones(1, 3), torch.ones(2, 3)]
    strided = torch.nested.nested_tensor(rows)
    jagged = torch.nested.nested_tensor(rows, layout=torch.jagged)
    with traced(norms=True, depth=1) as calls:
        strided.neg()
        torch.ops.aten.neg(jagged)
    assert calls[0].results.startswith("f32[2,?,3]@cpu nested norm=3 ")
    assert find(calls, "aten::neg", "Python").results == "f32[2,?,3]@cpu NestedTensor"


def test_values_that_cannot_be_read_are_left_out(shown):
    freed, shrunk = torch.ones(1000), torch.ones(1000)
    freed.untyped_storage().resize_(0)
    shrunk.untyped_storage().resize_(8)
    repeated = torch.sparse_coo_tensor([[0, 0]], [1.0, 1.0], (2,))
    assert shown(freed).results == shown(shrunk).results == "f32[1000]@cpu"
    assert shown(torch.ones(2, device="meta")).results == "f32[2]@meta"
    assert shown(torch._efficientzerotensor(2)).results == "f32[2]@cpu zero"
    assert shown(repeated).results == "f32[2]@cpu sparse_coo"
    assert "norm" not in shown(torch.ones(1).expand(10**13)).results


def test_a_buffer_in_flight_is_not_read_until_the_program_uses_it():
    script = PROGRAMS / "collectives_in_flight.py"
    done = python_file(script, "view", trace="norms,op=view,rank=0,depth=1", warm="torch")
    results = [call.results for call in parse(done.stdout, filtered=True)]
    assert results == ["f32[2,2]@cpu", "f32[4,1]@cpu norm=2 min=1 max=1 mean=1"]
