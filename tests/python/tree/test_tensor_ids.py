"""Each result has a new id, and each argument has that of the result that it is."""

import json
import random

import numpy
import pytest
import torch
import torch_simple_trace as st
from harness import PROGRAMS, command, findings, torchrun
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, TensorDataset


def top_level(calls, op=None):
    return [call for call in calls if call["depth"] == 0 and op in (None, call["op"])]


def ids(values):
    return [value["id"] for value in values if isinstance(value, dict)]


@pytest.mark.quick
def test_views_and_in_place_ops_make_new_ids(recorded):
    outside = torch.ones(2, 2)
    with recorded() as calls:
        x = outside + 1
        turned = x.t()
        x.add_(turned.clone())
        x * turned
    add, t, clone, add_, mul = top_level(calls)
    [x], [turned], [copy], [changed] = (ids(call["outputs"]) for call in (add, t, clone, add_))
    assert ids(add["inputs"]) == [None]
    assert ids(add_["inputs"]) == [x, copy] and ids(mul["inputs"]) == [changed, turned]
    results = [number for call in calls for number in ids(call["outputs"])]
    assert sorted(results) == list(range(1, len(results) + 1))


OPS = [
    lambda a, b: a + b,
    lambda a, b: a @ b,
    lambda a, b: a.clone().mul_(b),
    lambda a, b: a.clone().t(),
    lambda a, b: torch.cat([a, b])[2:6],
    lambda a, b: torch.stack([a, b]).unbind()[1],
    lambda a, b: nn.functional.linear(a, b),
    lambda a, b: a.sort().values,
]


@pytest.mark.parametrize("norms", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_a_random_program_that_frees_and_hides_tensors_is_followed_exactly(recorded, seed, norms):
    """Its tensors all have one shape, so an address that comes back could fool the reader."""
    draw = random.Random(seed)
    pool = [(torch.ones(4, 4), None) for _ in range(4)]
    expected = []
    with recorded(norms=norms) as calls:
        for number in range(300):
            (a, a_from), (b, b_from) = draw.sample(pool, 2)
            torch.maximum(a, b)
            expected.append([a_from, b_from])
            way = draw.randrange(5)
            if way == 0:
                with st.no_trace():
                    made = draw.choice(OPS)(a, b), None
            else:
                result = (
                    draw.choice(OPS)(a, b) if way > 1 else torch.from_numpy(numpy.eye(4, 4, 0, "f"))
                )
                made = result, number
                torch.minimum(result, result)
            pool[draw.randrange(4)] = made
            a = b = made = result = None

    id_of, looks, before = {None: None}, [], None
    for call in top_level(calls):
        if call["op"] == "aten::maximum":
            looks.append(ids(call["inputs"]))
        elif call["op"] == "aten::minimum":
            id_of[len(looks) - 1] = call["inputs"][0]["id"]
            assert str(id_of[len(looks) - 1]) in json.dumps(before["outputs"])
        before = call
    assert looks == [[id_of[source] for source in pair] for pair in expected]


def test_what_was_made_between_two_blocks_or_by_a_worker_is_no_earlier_result():
    loader = DataLoader(TensorDataset(torch.ones(40, 3)), batch_size=2, num_workers=1)
    with st.simple_trace(output="loader.trace"):
        for [batch] in loader:
            batch.exp().exp()
    for _ in range(20):
        batch = torch.ones(2, 3)
        with st.simple_trace(output="blocks.trace"):
            batch.exp().exp()
        del batch
    for path in "loader.trace", "blocks.trace":
        calls = top_level(st.load(path), "aten::exp")
        assert [ids(call["inputs"]) for call in calls[::2]] == [[None]] * 20
        assert all(
            ids(a["outputs"]) == ids(b["inputs"])
            for a, b in zip(calls[::2], calls[1::2], strict=True)
        )


def test_a_backward_op_reads_what_the_forward_pass_saved_and_a_detached_tensor_is_another(recorded):
    weight = torch.ones(3, requires_grad=True)
    with recorded() as calls:
        y = weight.tanh()
        y.detach().neg()
        y.sum().backward()
    by_op = {call["op"]: call for call in top_level(calls)}
    [y] = ids(by_op["aten::tanh"]["outputs"])
    assert ids(by_op["aten::sum"]["inputs"]) == [y] != ids(by_op["aten::neg"]["inputs"])
    assert y in ids(by_op["aten::tanh_backward"]["inputs"])


def test_nested_ops_pass_their_results_to_each_other_and_not_to_the_program(recorded):
    class Doubling(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            args[0].view_as(args[0])
            return op(args[0].neg())

    with recorded() as calls:
        x = torch.ones(3)
        with Doubling():
            x.exp()
        x.sin()
    neg, exp = ([c for c in calls if c["op"] == op][-1] for op in ("aten::neg", "aten::exp"))
    assert ids(exp["inputs"]) == ids(neg["outputs"])
    assert ids(top_level(calls)[-1]["inputs"]) == ids(calls[0]["outputs"])


def test_a_buffer_that_a_kernel_allocates_is_not_the_freed_result_at_its_address(recorded):
    x = torch.ones(4, 8)
    with recorded() as calls:
        for _ in range(50):
            x.sum(0, keepdim=True)
            x.mean(0, keepdim=True)  # which passes its buffer on to sum
    assert [ids(call["inputs"]) for call in calls if call["op"] == "aten::fill_.Scalar"] == [
        [None]
    ] * 100


def test_the_calls_of_a_finding_have_the_ids_of_the_recording(recorded):
    with recorded(norms=True) as calls:
        (-torch.ones(3)).log().sum().item()
    [found] = findings("run.trace")
    assert found["at"] == calls[found["at"]["index"]] and found["at"]["inputs"][0]["id"]


def test_a_distributed_tensor_has_its_placements_and_can_be_followed():
    script = PROGRAMS / "distributed_training.py"
    torchrun(script, "tensor", trace="output=run.trace", warm="compiler")
    tensors = [
        value
        for call in top_level(st.load("run.rank1.trace"))
        for value in call["inputs"]
        if isinstance(value, dict) and value.get("form") == "DTensor"
    ]
    assert {tensor["placements"] for tensor in tensors} >= {"Shard(0)", "Shard(1)", "Replicate()"}
    assert sum(tensor["id"] is not None for tensor in tensors) > 0.8 * len(tensors)
    tree = command("show", ".", "--format", "tree", "--rank", 1).stdout
    assert "DTensor[Shard(0)]" in tree and all(
        line.startswith("[rank 1] ") for line in tree.splitlines()
    )
    assert "Shard" not in command("show", "run.rank1.trace", "--shapes").stdout
