"""Which ops appear, and what their lines say."""

import os
import re
import sys
import threading
from collections import Counter

import pytest
import torch
from harness import find, names, without_ids
from torch import nn
from torch_simple_trace import _native

pytestmark = pytest.mark.quick


@torch.library.custom_op("capture_test::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    if x.numel() == 0:
        raise KeyError("nothing to double\nsecond line")
    return x * 2


def test_unique_is_nested(traced):
    with traced() as calls:
        torch.unique(torch.randn(100))
    assert names(calls, depth=0) == ["aten::randn", "aten::_unique2"]
    assert find(calls, "aten::normal_", "CPU").parent.op == "aten::randn"
    assert {(c.pid, c.tid, c.arguments, c.results) for c in calls} == {
        (os.getpid(), threading.get_native_id(), "", "")
    }


def test_a_training_step_has_the_ops_that_the_profiler_sees(traced):
    model = nn.Sequential(nn.Conv1d(4, 8, 3), nn.BatchNorm1d(8), nn.TransformerEncoderLayer(6, 2))
    optimizer = torch.optim.AdamW(model.parameters())
    with traced(norms=True, hashes=True) as calls, torch.profiler.profile() as profile:
        model(torch.randn(2, 4, 8)).sum().backward()
        optimizer.step()
    profiled = Counter(event.name() for event in profile.profiler.kineto_results.events())
    ours = Counter(call.op.split(".")[0] for call in calls)
    assert ours["aten::convolution_backward"] == 1
    assert {op: n for op, n in ours.items() if op.startswith("aten::")} == {
        op: n for op, n in profiled.items() if op.startswith("aten::")
    }


def test_kernels_are_named_by_their_key(traced):
    x = torch.eye(2)
    sparse = x.to_sparse()
    with traced() as calls:
        nn.functional.linear(x, x)
        sparse.neg()
        torch.empty(2, device="meta")
    assert find(calls, "aten::linear").kernel == "CompositeImplicitAutograd"
    assert find(calls, "aten::mm").kernel == "CPU"
    assert find(calls, "aten::neg").kernel == "SparseCPU"
    assert [c.kernel for c in calls if c.depth == 0][-1] == "Meta"


def test_a_custom_op_shows_its_inside(traced):
    x = torch.ones(2)
    with traced() as calls:
        double(x)
    assert find(calls, "aten::mul.Tensor").parent.op == "capture_test::double"


def test_an_op_defined_again_is_described_anew(traced):
    for name in "first", "second":
        library = torch.library.Library("capture_redefined", "FRAGMENT")
        library.define(f"op(int {name}) -> int")
        library.impl("op", lambda n: n, "CompositeExplicitAutograd")
        with traced(shapes=True) as calls:
            torch.ops.capture_redefined.op(1)
        library._destroy()
        assert calls[0].arguments == f"{name}=1"


def test_errors_step_out_and_arrive_unchanged(traced):
    x, nothing = torch.ones(2, 3), torch.ones(0)
    with pytest.raises(RuntimeError) as untraced:
        x @ x
    with traced() as calls:
        with pytest.raises(RuntimeError) as raised:
            x @ x
        with pytest.raises(KeyError, match="second line"):
            double(nothing)
    assert str(raised.value) == str(untraced.value)
    assert find(calls, "aten::matmul").results == f"raised: {untraced.value}"
    assert "nothing to double" in find(calls, "capture_test::double").results


def test_shapes_describe_every_argument(traced):
    x = torch.ones(4, 8, dtype=torch.bfloat16).t()
    with traced(shapes=True, depth=1) as calls:
        x.sum(dim=[0], dtype=torch.float64)
        nn.functional.gelu(x, approximate="tanh")
        torch.cat([x, x], dim=-1)
        x + 0.5
    tensor = "bf16[8,4]@cpu strides=[1,8]"
    assert [call.arguments for call in calls] == [
        f"{tensor}, dim=[0], keepdim=False, dtype=float64",
        f'{tensor}, approximate="tanh"',
        f"tensors=[{tensor}, {tensor}], dim=-1",
        f"{tensor}, other=0.5, alpha=1",
    ]
    assert calls[0].results == "f64[4]@cpu"


def test_timing_is_on_the_step_out_line(traced):
    with traced(timing=True) as calls:
        torch.ones(3)
    assert calls and all(re.fullmatch(r"\d+\.\d\d[um]?s", call.results) for call in calls)


@pytest.mark.parametrize(
    ("options", "keeps"),
    [
        ({"depth": 1}, lambda call: call.depth == 0),
        ({"op": "aten::addmm"}, lambda call: call.op == "aten::addmm"),
        ({"op": ["*relu", "copy_"]}, lambda call: call.op in ("aten::relu", "aten::copy_")),
        ({"skip": "aten::*_*"}, lambda call: "_" not in call.op),
        (
            {"skip": "views"},
            lambda call: call.op[6:] in ("linear", "addmm", "copy_", "relu", "clamp_min"),
        ),
    ],
)
def test_filters_keep_indexes_and_depths(traced, options, keeps):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.ReLU()).requires_grad_(False), torch.ones(2, 3)
    with traced() as everything:
        model(x)
    with traced(**options) as shown:
        model(x)
    expected = [(call.op, call.index, call.depth) for call in everything if keeps(call)]
    assert expected and [(call.op, call.index, call.depth) for call in shown] == expected


def test_the_kernels_for_common_ops_describe_and_raise_as_the_fallback_does(recorded):
    def program(x, view, add_):
        add_(view(x, [3, 2]), two, alpha=0.5)
        with pytest.raises(RuntimeError, match="invalid for input of size 6"):
            view(x, [4])

    library = torch.library.Library("capture_boxed", "FRAGMENT")
    library.define("view(Tensor(a) self, SymInt[] size) -> Tensor(a)")
    library.define("add_(Tensor(a!) self, Tensor other, *, Scalar alpha=1) -> Tensor(a!)")
    for name in "view", "add_":
        library.impl(name, getattr(torch.Tensor, name), "CompositeImplicitAutograd")
    x, two = torch.ones(6), torch.tensor(2.0)
    references = sys.getrefcount(x), x._use_count()
    with recorded() as calls:
        program(x, torch.Tensor.view, torch.Tensor.add_)
        program(x, torch.ops.aten.view.default, torch.ops.aten.add_.Tensor)
        program(x, torch.ops.capture_boxed.view, torch.ops.capture_boxed.add_)
    library._destroy()
    assert references == (sys.getrefcount(x), x._use_count()) and x.tolist() == [4] * 6
    # An error from a kernel written in Python begins with its type.
    seen = [
        (c["inputs"], c["outputs"], c["error"] and c["error"].removeprefix("RuntimeError: "))
        for c in without_ids(calls)
        if c["depth"] == 0
    ]
    assert seen[:3] == seen[3:6] == seen[6:]


def test_a_number_given_for_a_tensor_is_described_alike_with_and_without_boxing(recorded):
    x = torch.ones(6)
    with recorded() as calls:
        x.add_(2)
        torch.add(x, 2, out=x)  # no kernel has this signature
    unboxed, boxed = (call["inputs"][:2] for call in without_ids(calls) if call["depth"] == 0)
    assert unboxed == boxed and unboxed[1] == 2


def test_ops_share_a_kernel_only_if_their_signatures_are_the_same(traced):
    x = torch.ones(2)
    with traced() as calls:
        x.erf().atan2_(x)
        # Its schema has the types of atan2_, but its C++ signature differs.
        torch.ops.aten.resize_as_sparse_(x.to_sparse(), x.to_sparse())
    unboxed = torch._C._dispatch_get_registrations_for_dispatch_key(_native.dispatch_key_name())
    ops = ["aten::erf", "aten::atan2_", "aten::resize_as_sparse_"]
    assert [op in unboxed for op in ops] == [True, True, False] and set(ops) <= set(names(calls))
