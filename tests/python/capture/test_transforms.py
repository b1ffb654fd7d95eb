"""The tracer sees inside torch's transforms, and changes nothing about them."""

import gc
import weakref

import pytest
import torch
from harness import find, messages, names, parse, python
from torch import func, nn
from torch.nn.attention.flex_attention import flex_attention
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

X = torch.linspace(0, 1, 16).reshape(4, 4)


class Log(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op)
        return op(*args, **(kwargs or {}))


def under_autocast():
    with torch.autocast("cpu"):
        return torch.mm(X, X)


def checkpointed(reentrant):
    x = X.clone().requires_grad_()
    checkpoint(
        lambda t: nn.functional.dropout(t.sin()), x, use_reentrant=reentrant
    ).sum().backward()
    return x.grad


def scripted():
    unit = torch.jit.CompilationUnit("def f(x, n: int):\n  return n * x.sin()\n")
    return unit.f(X, 3)


def looped():
    return torch.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, x.sin()), (torch.tensor(0), X))


def attended():
    heads = X.expand(1, 1, 4, 4).repeat(1, 1, 1, 4)
    return flex_attention(heads, heads, heads, score_mod=lambda score, *_: score.sin())


@pytest.mark.quick
@pytest.mark.parametrize(
    ("program", "op", "outer_kernel"),
    [
        (under_autocast, "aten::mm", "AutocastCPU"),
        (lambda: func.vmap(torch.sin)(X), "aten::sin", "FuncTorchDynamicLayerFrontMode"),
        (lambda: func.grad(lambda x: x.sin().sum())(X), "aten::cos", None),
        (lambda: func.jacfwd(torch.sin)(X), "aten::cos", None),
        (lambda: func.functionalize(lambda x: x.clone().sin_())(X), "aten::sin", None),
        (lambda: TwoTensor(X, X + 1).sin().b, "aten::sin", "Python"),
        (lambda: checkpointed(reentrant=True), "aten::cos", None),
        (lambda: checkpointed(reentrant=False), "aten::cos", None),
        (scripted, "aten::sin", None),
        (
            lambda: torch.cond(X.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (X,)),
            "aten::sin",
            None,
        ),
        (looped, "aten::sin", None),
        (attended, "aten::sin", None),
    ],
)
def test_the_real_kernel_is_seen_and_the_result_is_the_same(traced, program, op, outer_kernel):
    torch.manual_seed(0)
    with traced(norms=True, hashes=True) as calls:
        result = program()
    torch.manual_seed(0)
    torch.testing.assert_close(result, program(), rtol=0, atol=0)
    assert "norm=" in find(calls, op, "CPU").results
    assert outer_kernel in (None, find(calls, op).kernel)


@pytest.mark.quick
def test_wrapped_tensors_are_called_what_they_are(traced):
    with traced(norms=True) as calls:
        func.vmap(torch.sin)(X)
        func.grad(lambda x: x.tan().sum())(X)
        TwoTensor(X, X).exp()
    assert find(calls, "aten::sin").results == "f32[4]@cpu batched"
    assert find(calls, "aten::tan").results == "f32[4,4]@cpu grad_wrapper"
    assert find(calls, "aten::exp").results == "f32[4,4]@cpu TwoTensor"


@pytest.mark.quick
def test_a_dispatch_mode_sees_the_same_ops_and_is_seen_through(traced):
    def program():
        with Log() as log:
            nn.functional.linear(X, X).to_mkldnn()
        return log.ops

    with traced(norms=True, hashes=True) as calls:
        seen = program()
    assert seen == program()
    assert find(calls, "aten::mm", "CPU").parent.kernel == "Python"


def test_the_op_that_cannot_be_boxed_is_traced_and_still_raises(traced):
    v = torch.ones(2)
    with traced() as calls:
        torch.addr(torch.ones(2, 2), v, v, out=torch.empty(2, 2))
        with pytest.raises(RuntimeError, match="size mismatch"):
            torch.ones(1, 2).addr_(v, v)
    assert names(calls).count("aten::addr.out") == 2


@pytest.mark.quick
def test_no_tensor_is_kept_alive(traced):
    with traced(norms=True, hashes=True):
        gc.disable()
        try:
            x = torch.ones(4)
            with pytest.raises(RuntimeError):
                x.add_(torch.ones(3))
            y = x.add_(1).exp()
            alive = [weakref.ref(t) for t in (x, y, x.untyped_storage(), y.untyped_storage())]
            del x, y
            assert [reference() for reference in alive] == [None] * 4
        finally:
            gc.enable()


def test_beside_anomaly_mode_and_gradcheck(traced):
    x = torch.zeros(3, dtype=torch.double, requires_grad=True)
    with traced(norms=True) as calls:
        assert torch.autograd.gradcheck(
            torch.sin, x, check_batched_grad=True, check_forward_ad=True
        )
        assert torch.autograd.gradgradcheck(torch.sin, x)
        with torch.autograd.detect_anomaly(), pytest.raises(RuntimeError, match="SqrtBackward0"):
            (x.sqrt() * 0).sum().backward()
    assert any("nan=3" in call.results for call in calls)


def test_beside_hooks_that_modify_values(traced):
    layer = nn.Linear(4, 4)
    layer.register_forward_pre_hook(lambda module, inputs: inputs[0].mul_(2))
    layer.register_full_backward_pre_hook(lambda module, grads: (grads[0].cos(),))
    layer.weight.register_hook(torch.tanh)

    def gradient():
        with torch.autograd.graph.saved_tensors_hooks(torch.neg, torch.neg):
            return torch.autograd.grad(layer(X.clone()).sum(), layer.weight)[0]

    with traced(norms=True) as calls:
        result = gradient()
    assert torch.equal(result, gradient())
    assert {"aten::mul_.Tensor", "aten::cos", "aten::tanh", "aten::neg"} <= set(names(calls))


def test_beside_torch_logs():
    done = python(
        "import torch; torch.compile(lambda x: x.sin(), backend='eager')(torch.ones(2))",
        trace="1",
        env={"TORCH_LOGS": "graph_code"},
    )
    assert "TRACED GRAPH" in done.stderr and messages(done) == []
    assert names(parse(done.stdout), depth=0) == ["aten::ones", "aten::sin"]
