"""The names of modules and parameters, however a model is wrapped or called."""

import copy
import gc
import weakref
from itertools import chain

import pytest
import torch
import torch_simple_trace as st
from harness import PROGRAMS, torchrun
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

X = torch.ones(1, 4)


class Lit(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(4, 8))
        self.head = nn.Sequential(nn.Linear(8, 2, bias=False))

    def training_step(self, x):
        return self.head(self.encoder(x))

    def forward(self, x):
        return self.training_step(x)


class Loop:
    def __init__(self):
        self.model = Lit()

    def run(self):
        return self.model.head(self.model.encoder(X))


def with_wrapped_parts():
    model = Lit()
    model.encoder = torch.compile(checkpoint_wrapper(model.encoder), backend="eager")
    with torch.compiler.set_stance("force_eager"):
        nn.DataParallel(model)(X)


def modules_of(calls, op="aten::linear"):
    return [call["module"] for call in calls if call["op"] == op]


def names_in(values):
    tensors = [
        item for value in values or [] for item in (value if isinstance(value, list) else [value])
    ]
    return [
        (tensor["parameter"], tensor.get("role"))
        for tensor in tensors
        if isinstance(tensor, dict) and "parameter" in tensor
    ]


def inputs_of(calls, op):
    return [names_in(call["inputs"]) for call in calls if call["op"] == op]


@pytest.mark.quick
@pytest.mark.parametrize(
    "program",
    [
        lambda: Lit()(X),
        lambda: Lit().training_step(X),
        lambda: (model := Lit()).head(model.encoder(X)),
        lambda: Loop().run(),
        with_wrapped_parts,
    ],
)
def test_a_module_has_one_name_however_it_is_called(recorded, program):
    with recorded() as calls:
        program()
    assert modules_of(calls) == ["Lit.encoder.0", "Lit.head.0"]
    assert inputs_of(calls, "aten::linear") == [
        [("Lit.encoder.0.weight", None), ("Lit.encoder.0.bias", None)],
        [("Lit.head.0.weight", None)],
    ]


def test_a_compiled_graph_adds_nothing_to_a_name(recorded):
    with recorded() as calls:
        torch.compile(Lit(), backend="aot_eager")(X)
    assert {call["module"] for call in calls if call["op"] == "aten::addmm"} == {"Lit"}


def test_a_part_is_renamed_once_it_has_an_owner_and_keeps_that_name(recorded):
    part, model = nn.Sequential(nn.Linear(4, 8)), Lit()
    with recorded() as calls:
        part(X)
        model.encoder = part
        model.training_step(X)
    assert modules_of(calls) == ["Sequential.0", "Lit.encoder.0", "Lit.head.0"]
    assert inputs_of(calls, "aten::linear")[1][0] == ("Lit.encoder.0.weight", None)


def test_a_check_takes_what_it_is_given_for_the_whole_model():
    model = Lit()
    model(X)
    assert [row.module for row in st.trace_shapes(model.encoder, X).rows] == ["Sequential.0"]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_ddp_and_fsdp_add_nothing_to_a_name(strategy):
    torchrun(
        PROGRAMS / "distributed_training.py", strategy, trace="output=run.trace", warm="compiler"
    )
    calls = list(st.load("run.rank0.trace"))
    assert set(modules_of(calls, "aten::embedding")) == {"Sequential.0"}
    assert {call["module"].split(".")[0] for call in calls if call["module"]} == {"Sequential"}
    assert ("Sequential.1.linear1.weight", None) in chain(*inputs_of(calls, "aten::linear"))
    updated = chain(*inputs_of(calls, "aten::lerp_.Scalar"))
    assert {("Sequential.3.bias", "exp_avg"), ("Sequential.3.bias", "grad")} <= set(updated)


@pytest.mark.quick
@pytest.mark.parametrize("foreach", [False, True])
def test_gradients_and_optimizer_state_have_their_parameters_name(recorded, foreach):
    model = Lit()
    model.encoder.requires_grad_(False)
    optimizer = torch.optim.Adam(model.head.parameters(), foreach=foreach)
    with recorded() as calls:
        for _ in range(2):
            optimizer.zero_grad()
            model(X).sum().backward()
            model.head[0].weight.grad.sin()
            optimizer.step()
    name = "Lit.head.0.weight"
    assert inputs_of(calls, "aten::linear")[0][0] == ("Lit.encoder.0.weight", None)
    assert inputs_of(calls, "aten::sin") == [[(name, "grad")]] * 2
    assert inputs_of(calls, "aten::lerp_.Scalar") == [[(name, "exp_avg"), (name, "grad")]] * 2
    assert [names_in(c["outputs"]) for c in calls if c["op"] == "aten::addcdiv_"] == [
        [(name, None)]
    ] * 2


def test_names_follow_new_memory_and_never_pass_to_a_stranger(recorded):
    model = Lit()
    with recorded() as calls:
        model(X)
        model.double()(X.double())
        teacher = copy.deepcopy(model.head)
        teacher(torch.ones(8).double())
        storage = weakref.ref(model.head[0].weight.untyped_storage())
        del model, teacher
        gc.collect()
        assert storage() is None
        for _ in range(500):
            torch.ones(2, 8).cos()
    first_names = [names[0][0] for names in inputs_of(calls, "aten::linear")]
    assert first_names == ["Lit.encoder.0.weight", "Lit.head.0.weight"] * 2 + [
        "Sequential.0.weight"
    ]
    assert not any(inputs_of(calls, "aten::cos"))


def test_a_module_that_gets_new_parameters_for_each_call_still_has_their_names(recorded):
    def load(layer, inputs):
        layer.weight = nn.Parameter(torch.eye(4))

    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(600)))
    for layer in model:
        layer.register_forward_pre_hook(load)
    with recorded() as calls:
        model(X)
    assert inputs_of(calls, "aten::linear") == [
        [(f"Sequential.{i}.weight", None)] for i in range(600)
    ]


def test_tied_flat_and_functionally_used_parameters(recorded):
    model = nn.ModuleDict({"a": nn.Linear(4, 4), "b": nn.Linear(4, 4)})
    model.b.weight = model.a.weight
    flat = torch.zeros(8)
    model.a.bias.data, model.b.bias.data = flat[:4], flat[4:]
    with recorded() as calls:
        nn.functional.linear(X, model.b.weight, model.b.bias)
        flat.cos()
        nn.Parameter(torch.ones(2)).cos()
    assert inputs_of(calls, "aten::linear") == [
        [("ModuleDict.a.weight", None), ("ModuleDict.b.bias", None)]
    ]
    assert inputs_of(calls, "aten::cos") == [[], []]
