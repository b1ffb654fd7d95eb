"""A plain recording describes a call only once, and must still hold what a full one does."""

import itertools
import re
from pathlib import Path

import pytest
import torch
import torch_simple_trace as st
from harness import command
from torch import nn

pytestmark = pytest.mark.quick
VARYING = ("time_ns", "duration_ns")


def calls_of(program, path, **options):
    torch.manual_seed(0)
    with st.simple_trace(output=path, **options):
        program()
    return [{key: call[key] for key in call if key not in VARYING} for call in st.load(path)]


def train(steps, width=8):
    layers = [nn.TransformerEncoderLayer(width, 2, 2 * width, batch_first=True) for _ in range(3)]
    model = nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(2, 5, width)).square().mean().backward()
        optimizer.step()


def calls_that_differ_in_one_detail():
    square, weight = torch.ones(2, 2), torch.ones(2, 2, requires_grad=True)
    with torch.no_grad():
        view_of_weight = weight[:]
    tensors = [
        *(square, square.t(), square.double(), square.to("meta"), square.to_sparse()),
        *(torch.ones(3, 2)[:2], torch.ones(3, 2)[1:], torch.ones(2, 2, 1), torch.ones(2, 3)[:, :2]),
        *(weight, weight * 2, view_of_weight),
    ]
    numbers = [1, 2, True, 1.0, 2.0, -0.0, 0.0, 1j, 2j]
    for _, tensor, number in itertools.product(range(2), tensors, numbers):
        tensor * number
        torch.full((2,), number)
    for _, tensor in itertools.product(range(2), tensors[:4]):
        for dims, keep in itertools.product(([0], [1], [0, 1], None), (False, True)):
            tensor.sum(dims, keep)
        for mode in "floor", "trunc", None:
            torch.div(tensor, tensor, rounding_mode=mode)
        torch.cat([tensor] * 2), torch.cat([tensor] * 3)
        torch.add(tensor, 1, out=tensor.clone()), tensor.clone().add_(1)
        torch.aminmax(tensor, out=(tensor.new_empty(()), tensor.new_empty(())))
        torch._foreach_mul_([tensor.clone()], [0.5]), torch._foreach_mul_([tensor.clone()], [0.25])


@pytest.mark.parametrize("program", [calls_that_differ_in_one_detail, lambda: train(3)])
def test_it_holds_the_same_calls_as_one_that_describes_each(program):
    options = {"plain": {}, "described": {"memory": True}}
    plain, described = (calls_of(program, f"{name}.trace", **options[name]) for name in options)
    assert len(plain) > 500 and plain == described


def test_calls_that_were_open_when_a_block_was_dropped_keep_their_arguments(op_library):
    def many_ops(x, scale):
        for size in range(4000):
            x.expand(size, 3)

    library = op_library("predicted")
    library.define("long(Tensor x, float scale) -> ()")
    library.impl("long", lambda x, scale: many_ops(x, scale) if scale > 1 else None, "CPU")
    model = nn.Linear(2, 3)
    with st.simple_trace(output="run.trace", keep="256KB"):
        for scale in 0.5, 2.5:  # the second is known by its digest alone
            torch.ops.predicted.long(model.bias, scale)
    first = next(iter(st.load("run.trace")))
    assert (first["index"], first["op"]) == (1, "predicted::long")
    assert first["inputs"][0]["parameter"] == "Linear.bias" and first["inputs"][1] == 2.5
    assert "dropped" in command("check", "run.trace").stdout


def test_training_takes_at_most_eight_bytes_a_call():
    with st.simple_trace(output="run.trace"):
        train(40)
    calls = int(re.match(r"(\d+) ops", command("summary", "run.trace").stdout)[1])
    assert Path("run.trace").stat().st_size <= 8 * calls


def test_nested_calls_lie_within_their_parents_when_the_program_may_stop(recorded):
    with recorded(stop="nan") as calls:
        train(1)
    ends = {}
    for call in calls:
        ends[call["depth"]] = call["time_ns"] + call["duration_ns"]
        assert ends[call["depth"]] <= ends.get(call["depth"] - 1, float("inf"))
