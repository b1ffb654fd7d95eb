"""The table of op facts agrees with torch, and no op is judged by a part of its name."""

import fnmatch
import json

import pytest
import torch
import torch.distributed._functional_collectives
import torch.distributed._symmetric_memory  # these two define some of the ops
import torch_simple_trace as st
from harness import command
from torch_simple_trace import _native

pytestmark = pytest.mark.quick


def kind_of_difference(program, *flags):
    for name in "ab":
        with st.simple_trace(norms=True, hashes=True, output=f"{name}.trace"):
            program(name == "b")
    done = command("diff", "a.trace", "b.trace", "--json", *flags, check=False)
    return json.loads(done.stdout)["first_difference"]["kind"]


@pytest.fixture
def define():
    """Defines an op whose kernel calls no traced op, as a C++ extension's would not."""
    with torch.library._scoped_library("mylib", "FRAGMENT") as library:

        def define(name, kernel, tags=()):
            library.define(f"{name}(Tensor x) -> Tensor", tags=tags)
            library.impl(name, st.no_trace()(kernel), "CPU")
            return getattr(torch.ops.mylib, name)

        yield define


@pytest.mark.skipif(torch.__version__ < (2, 16), reason="older releases lack some of the ops")
def test_every_name_in_the_table_is_an_op_of_this_torch():
    ops = {name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names()}

    def exists(name):
        forms = name, name.replace("aten::", "aten::_foreach_")
        return any({form, f"{form}_"} & ops for form in forms) or fnmatch.filter(ops, name)

    names = _native.names_with_facts()
    assert len(names) > 300 and not exists("aten::no_such_op")
    assert [name for name in names if not exists(name)] == []


@pytest.mark.parametrize(
    ("name", "tags", "kind"),
    [("normalize", (), "same_call"), ("jitter", (torch.Tag.nondeterministic_seeded,), "random")],
)
def test_a_custom_op_is_a_random_draw_only_if_it_is_tagged(define, name, tags, kind):
    shifts = iter([1, 2])
    op = define(name, lambda x: x + next(shifts), tags)
    assert kind_of_difference(lambda _: op(torch.ones(4)).sum().item()) == kind


def test_attention_without_dropout_is_no_random_draw():
    def attend(in_b):
        query = torch.full((1, 1, 4, 8), 100.0)
        value = torch.tensor([1.0, -1.0, 1.0, -1.0 + 1e-3 * (1 + in_b)]).view(1, 1, 4, 1)
        value = value.repeat(1, 1, 1, 8)
        torch.nn.functional.scaled_dot_product_attention(query, query, value).sum().item()

    assert kind_of_difference(attend, "--rtol", "0.01") == "amplified"


def test_a_custom_op_gets_no_cause_from_its_name(define):
    op = define("padded_log", torch.log)
    assert st.find_first_nan(Calling(op), torch.tensor([0.0, 2.0, 3.0])).cause is None
    assert st.find_first_nan(Calling(torch.log), torch.tensor([0.0, 2.0, 3.0])).cause == "log of 0"


def test_a_custom_op_is_a_sync_if_it_is_tagged_so(define):
    count = define("count", torch.sum, (torch.Tag.data_dependent_output,))
    with st.simple_trace(output="run.trace"):
        count(torch.ones(2))
    assert "mylib::count on cpu" in command("summary", "run.trace").stdout


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function
