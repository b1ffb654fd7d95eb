"""The one-call checks."""

import copy
import dataclasses

import pytest
import torch
import torch_simple_trace as st
from harness import line_of, long_limit, names
from torch import nn
from torch.nn import functional


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)
        self.norm = nn.BatchNorm2d(4)
        self.act = nn.ReLU(inplace=True)
        self.drop = nn.Dropout(0.5)
        self.head = nn.Linear(4, 5)

    def forward(self, x, shift=0.0):
        pooled = self.drop(self.act(self.norm(self.conv(x)))).mean((2, 3))
        scores = functional.relu(self.head(pooled))  # the second relu
        return {"scores": (scores + 1 + shift).log(), "both": (pooled, scores)}  # the log


@pytest.fixture
def model():
    torch.manual_seed(0)
    model = Net()
    model.drop.eval()
    return model


X = torch.randn(6, 3, 8, 8, generator=torch.Generator().manual_seed(0))


@pytest.mark.quick
def test_shapes_include_functional_calls(model):
    trace = st.trace_shapes(model, X, shift=1.0)
    rows = [(row.module, row.op, row.inputs[0], row.outputs) for row in trace.rows]
    assert rows[0] == ("Net.conv", "aten::conv2d", (6, 3, 8, 8), [(6, 4, 6, 6)])
    assert ("Net", "aten::mean.dim", (6, 4, 6, 6), [(6, 4)]) in rows
    assert trace.rows[-1].line == f"test_checks.py:{line_of('# the log', __file__)}"
    assert dataclasses.is_dataclass(trace) and len(str(trace).splitlines()) == len(rows) + 1


def test_shapes_are_printed_as_far_as_they_got(model, capsys):
    model.head = nn.Linear(7, 5)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        st.trace_shapes(model, X)
    last = capsys.readouterr().out.splitlines()[-1]
    assert last.split()[:2] == ["Net.head", "aten::linear"] and "(6, 4) (5, 7) (5,)" in last
    assert "raised" in last


@long_limit
@pytest.mark.quick
def test_the_first_nan_is_named_and_a_healthy_model_has_none(model, capfd):
    assert st.find_first_nan(model, X) is None
    found = st.find_first_nan(torch.compile(model), X, shift=-99.0)
    assert (found.op, found.module, found.file) == ("aten::log", "Net", __file__)
    assert (found.line, found.cause) == (line_of("# the log", __file__), "log of a negative number")
    assert str(found).endswith("reaches the model's output")
    assert st.find_first_nan(model, X.log()).kind == "input"
    assert capfd.readouterr() == ("", "")


def test_a_mask_is_no_finding_and_another_error_passes_through():
    class Masked(nn.Module):
        def forward(self, x):
            return x.masked_fill(x > 0, -torch.inf), x.div(0).nan_to_num()

    assert st.find_first_nan(Masked(), X) is None
    with pytest.raises(AttributeError):
        st.find_first_nan(Masked(), "text")


@pytest.mark.quick
def test_dead_channels_and_units_are_counted_over_all_batches(model):
    with torch.no_grad():
        model.norm.bias[1] = -99
        model.head.bias.copy_(torch.tensor([9, -99, 9, -99, 9]))
    report = st.dead_relu_report(model, [X, (X[:2], "labels"), {"x": X, "shift": 1.0}])
    rows = [(row.module, row.units, row.dead, row.share) for row in report.rows]
    assert rows == [("Net.act", 4, [1], 0.25), ("Net", 5, [1, 3], 0.4)]
    assert "40.0%" in str(report) and report.batches == 3

    batches = torch.eye(3)[:2].split(1)
    assert st.dead_relu_report(nn.ReLU(), batches).rows[0].dead == [2]


def test_the_units_of_a_transformer_are_its_last_axis():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    layer.linear1.bias.data[:4] = -99
    (row,) = st.dead_relu_report(layer, [torch.randn(40, 5, 8)]).rows
    assert (row.units, row.dead) == (16, [0, 1, 2, 3])


@pytest.mark.quick
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_captured_outputs_are_safe_from_later_in_place_ops(model, backend):
    expected = copy.deepcopy(model).norm(model.conv(X))
    run = torch.compile(model, backend=backend, fullgraph=True) if backend else model
    with st.capture(run, "no*", "Net") as activations:
        output = run(X)
    assert list(activations) == ["norm", ""] and activations["norm"].min() < 0
    torch.testing.assert_close(activations["Net.norm"], expected)
    assert torch.equal(activations[""]["both"][1], output["both"][1])
    assert "Net[both][1]" in str(activations)


@pytest.mark.quick
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_gradient_statistics_are_torchs(model, backend):
    outputs = []
    twin = copy.deepcopy(model)
    twin.conv.register_forward_hook(lambda *given: outputs.append(given[2]))
    run = torch.compile(model, backend=backend, fullgraph=True) if backend else model
    with st.grad_stats(model) as stats:
        for x in X, X * 2:
            run(x)["scores"].sum().backward()
    losses = [twin(x)["scores"].sum() for x in (X, X * 2)]
    rows = {(row.module, row.of): [row.mean, row.std, row.norm] for row in stats.rows}
    for key, targets in [
        (("Net.conv", "output"), outputs),
        (("Net.head", "weight"), [twin.head.weight] * 2),
    ]:
        pairs = zip(losses, targets, strict=True)
        both = torch.cat([torch.autograd.grad(*pair, retain_graph=True)[0] for pair in pairs])
        expected = [both.mean().item(), both.std().item(), both.norm().item()]
        assert rows[key] == pytest.approx(expected, rel=1e-4, abs=1e-7)
    assert str(stats).splitlines()[0].split()[-3:] == ["mean", "std", "norm"]


@pytest.mark.quick
@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize(
    "check", [st.trace_shapes, st.find_first_nan, lambda m, x: st.dead_relu_report(m, [x])]
)
def test_the_model_is_left_as_it_was(model, check, fails):
    model.drop.train()
    model.conv.eval()
    model.head = nn.Linear(7 if fails else 4, 5)
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    flags = [module.training for module in model.modules()]
    try:
        check(model, X)
    except RuntimeError:
        assert fails
    else:
        assert not fails
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert flags == [module.training for module in model.modules()]
    assert torch.equal(random, torch.get_rng_state()) and not st.using_simple_trace()


@pytest.mark.parametrize("context", [st.capture, st.grad_stats])
def test_hooks_are_removed_after_an_exception(model, context):
    with pytest.raises(RuntimeError), context(model):
        model(X[:, :1])
    assert not any(module._forward_hooks for module in model.modules())
    assert not any(parameter._backward_hooks for parameter in model.parameters())


def test_a_trace_goes_on_after_a_check(model, traced):
    with traced(depth=1) as calls:
        st.trace_shapes(model, X)
        X.cos()
    assert names(calls)[-1] == "aten::cos" and "aten::conv2d" not in names(calls)


@pytest.mark.quick
def test_bad_input_is_refused(model):
    with pytest.raises(ValueError, match="no module matches 'haed'; the nearest are head"):
        st.capture(model, "haed").__enter__()
    with pytest.raises(ValueError, match="no batch"):
        st.dead_relu_report(model, [])
    with pytest.raises(TypeError, match="a batch must be"):
        st.dead_relu_report(model, [3])
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
        st.trace_shapes(torch.sin, X)


def test_a_hugging_face_model_with_keyword_inputs():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=8, n_head=2, vocab_size=20)).eval()
    batch = {"input_ids": torch.arange(6)[None], "labels": torch.arange(6)[None]}
    assert st.find_first_nan(model, **batch) is None
    assert [(1, 6, 20)] in [row.outputs for row in st.trace_shapes(model, **batch).rows]
    with st.capture(model, "transformer", "h.?") as activations, st.grad_stats(model) as stats:
        model(**batch).loss.backward()
    assert list(activations) == ["transformer.h.0", "transformer.h.1", "transformer"]
    assert activations["transformer"]["last_hidden_state"].shape == (1, 6, 8)
    assert "GPT2LMHeadModel.transformer.h.1.attn" in {row.module for row in stats.rows}
    model.transformer.h[1].mlp.c_fc.bias.data[0] = torch.nan
    assert st.find_first_nan(model, **batch).module.endswith("h.1.mlp.c_fc")
