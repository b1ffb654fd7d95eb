"""Tracing adds no graph break, no recompile and no compile-time noise."""

import pytest
import torch
from harness import command, find, long_limit, names, python
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode


@torch.library.custom_op("compile_test::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halve.register_fake(torch.empty_like)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@long_limit
@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
@pytest.mark.parametrize("traced_first", [False, True])
def test_one_graph_serves_traced_and_untraced_calls(traced, backend, traced_first):
    weight, x = torch.randn(8, 8, requires_grad=True), torch.randn(4, 8)
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(lambda x: (x @ weight).tanh().sum(), backend=counter, fullgraph=True)

    def step():
        return torch.autograd.grad(compiled(x), weight)[0]

    if not traced_first:
        step()
    with traced(norms=True) as calls:
        result = step()
    assert torch.equal(result, step())
    assert counter.frame_count == 1
    products = [c for c in calls if c.op.startswith("aten::mm") and c.kernel == "CPU"]
    assert len(products) == 2 and all("norm=" in call.results for call in products)
    assert not [c for c in calls if "Fake" in c.arguments or "@meta" in c.arguments]


@pytest.mark.quick
def test_ops_around_a_graph_break_and_a_custom_op_are_seen(traced):
    @torch.compiler.disable
    def outside(x):
        return halve(x).cos()

    counter = CompileCounterWithBackend("eager")
    compiled = torch.compile(lambda x: halve(outside(x.sin())), backend=counter)
    x = torch.ones(2)
    compiled(x)
    with traced(depth=1) as calls:
        compiled(x)
        x.exp()
    assert [name.split("::")[1] for name in names(calls)] == ["sin", "halve", "cos", "halve", "exp"]
    assert counter.frame_count == 2


@pytest.mark.quick
@pytest.mark.parametrize("trains", [False, True])
def test_a_compiled_model_has_the_steps_and_the_name_of_an_eager_one(recorded, trains):
    class Net(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x)

    model, x = torch.compile(Net(2, 2), backend="aot_eager"), torch.ones(3, 2)
    with recorded() as calls, torch.set_grad_enabled(trains):
        for _ in range(3):
            model(x).cos()
    products = [call for call in calls if (call["op"], call["kernel"]) == ("aten::addmm", "CPU")]
    places = [(call["module"].split(".")[0], call["step"]) for call in products]
    assert places == [("Net", 0 if trains else step) for step in range(3)]


@pytest.mark.quick
def test_the_key_is_back_after_a_compiled_call(traced):
    x = torch.ones(2, 3)
    with traced() as calls:
        torch.compile(lambda t: t.sin(), backend="eager")(x)
        with pytest.raises(RuntimeError):
            x.mm(x)
    # Only the fallback can read an error's message, so this shows that the op went through it.
    assert "cannot be multiplied" in find(calls, "aten::mm").results


@pytest.mark.quick
def test_fake_ops_stay_out_and_export_is_unchanged(traced):
    model, x = torch.nn.Linear(2, 2), torch.ones(2)
    with traced(norms=True) as calls, FakeTensorMode():
        torch.ones(3).sin()
    assert calls == []
    with traced(norms=True):
        exported = torch.export.export(model, (x,))
    assert str(exported.graph) == str(torch.export.export(model, (x,)).graph)


def test_a_private_api_that_is_gone_costs_one_message_and_a_clean_verdict():
    done = python(
        """
        import torch, torch_simple_trace as st
        from torch_simple_trace._torch_internals.adapters import adapts
        for _ in range(2):
            adapts("torch", otherwise="a feature is lost")(lambda module: module._no_such_thing)
        with st.simple_trace(output="run.trace"):
            torch.ones(1)
        """,
        warm="torch",
    )
    assert done.stderr.count("a feature is lost") == 1
    verdict = command("check", "run.trace", check=False)
    assert verdict.returncode == 3 and "a feature is lost" in verdict.stdout
