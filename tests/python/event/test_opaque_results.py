"""Padding, seeds, workspaces and unwritten rows count for no rule, and not for the diff.

The kernels here run on the CPU, and return what torch's return on CUDA or XPU.
"""

import contextlib
import ctypes
import math

import pytest
import torch
import torch_simple_trace as st
from diffing import diff, first, record, record_kept
from harness import findings

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")


class Memory:
    """Allocates as a kernel does, in memory that holds something from before."""

    byte = 0xFF  # NaN in every floating-point dtype

    @classmethod
    def unwritten(cls, *shape, dtype=torch.float32):
        tensor = torch.empty(shape, dtype=dtype)
        ctypes.memset(tensor.data_ptr(), cls.byte, tensor.nbytes)
        return tensor

    @classmethod
    def differs_in(cls, is_b):
        cls.byte = 0x3F if is_b else 0xFF


def seed():
    return Memory.unwritten(dtype=torch.int64)


def workspace():
    return Memory.unwritten(64, dtype=torch.uint8)


def packed_bits():
    return Memory.unwritten(4, 9, dtype=torch.float16)


def logsumexp(marker):
    """A row with no visible key has the marker, and the tokens past the last are unwritten."""
    return lambda: torch.cat([torch.tensor([0.5, marker]), Memory.unwritten(2)])


def bag_size():
    return torch.cat([torch.tensor([2, 2]), Memory.unwritten(1, dtype=torch.int64)])


SEEDS_AT_6 = {6: seed, 7: seed}
# For each op, the results that are not plain values, by position.
RESULTS = {
    "_scaled_dot_product_flash_attention": {1: logsumexp(math.inf), **SEEDS_AT_6},
    "_flash_attention_forward": {1: logsumexp(math.inf), 2: seed, 3: seed},
    "_scaled_dot_product_efficient_attention": {1: logsumexp(math.inf), 2: seed, 3: seed},
    "_efficient_attention_forward": {1: logsumexp(math.inf), 2: seed, 3: seed},
    "_scaled_dot_product_cudnn_attention": {1: logsumexp(-math.inf), **SEEDS_AT_6},
    "_cudnn_attention_forward": {1: logsumexp(-math.inf), **SEEDS_AT_6},
    "_scaled_dot_product_fused_attention_overrideable": SEEDS_AT_6,
    "_scaled_dot_product_fused_attention_overrideable_backward": {3: packed_bits},
    "_flash_attention_forward_no_dropout_inplace": {0: logsumexp(math.inf)},
    "_cudnn_attention_forward_no_dropout_inplace": {0: logsumexp(-math.inf)},
    "_ctc_loss": {1: logsumexp(-math.inf)},
    "_embedding_bag": {2: bag_size},
    "_embedding_bag_forward_only": {2: bag_size},
    "nll_loss2d_forward": {1: Memory.unwritten},
    "_cudnn_rnn": {3: workspace},
    "miopen_rnn": {3: workspace},
    "cudnn_batch_norm": {3: workspace},
    "_batch_norm_with_update": {3: workspace},
    "_batch_norm_with_update_functional": {3: workspace},
    "_cslt_compress": {0: packed_bits},
    "_cudnn_init_dropout_state": {0: workspace},
    "_sparse_semi_structured_tile": dict.fromkeys(range(4), packed_bits),
    "_sparse_semi_structured_apply": dict.fromkeys(range(2), packed_bits),
}
# For each op that is given such results, the arguments that they are.
ARGUMENTS = {
    "_scaled_dot_product_flash_attention_backward": ["logsumexp", "philox_seed", "philox_offset"],
    "_flash_attention_backward": ["logsumexp", "rng_state", "unused"],
    "_scaled_dot_product_efficient_attention_backward": ["logsumexp", "philox_seed"],
    "_efficient_attention_backward": ["logsumexp", "philox_seed", "philox_offset"],
    "_scaled_dot_product_cudnn_attention_backward": ["logsumexp", "philox_seed", "philox_offset"],
    "_cudnn_attention_backward": ["logsumexp", "philox_seed", "philox_offset"],
    "_scaled_dot_product_fused_attention_overrideable_backward": ["logsumexp", "philox_seed"],
    "_ctc_loss_backward": ["log_alpha"],
    "_embedding_bag_backward": ["bag_size"],
    "_embedding_bag_dense_backward": ["bag_size"],
    "nll_loss2d_backward": ["total_weight"],
    "_cudnn_rnn_backward": ["reserve", "dropout_state"],
    "miopen_rnn_backward": ["reserve", "dropout_state"],
    "cudnn_batch_norm_backward": ["reserveSpace"],
    "batch_norm_backward": ["reserve"],
}


def value_of(kind, length=None):
    if isinstance(kind, torch.OptionalType):
        return value_of(kind.getElementType()) if "Tensor" in str(kind) else None
    if isinstance(kind, torch.ListType):
        return [value_of(kind.getElementType())] * (length or 1)
    return (
        torch.ones(4) if str(kind) == "Tensor" else {"bool": False, "float": 0.0}.get(str(kind), 1)
    )


@contextlib.contextmanager
def kernel_for(name, kernel):
    if not hasattr(torch.ops.aten, name):
        pytest.skip("this torch lacks the op")
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(name, kernel, "CPU")
        yield getattr(torch.ops.aten, name).default


@contextlib.contextmanager
def op_returning(name, results):
    """Gives a function that calls the op, and makes up the arguments that it is not given."""

    def kernel(*arguments, **options):
        made = [
            results[position]() if position in results else value_of(declared.type)
            for position, declared in enumerate(op._schema.returns)
        ]
        return tuple(made) if len(made) > 1 else made[0]

    def call(**given):
        needed = [one for one in op._schema.arguments if not one.has_default_value()]
        values = {one.name: value_of(one.type, one.N) for one in needed} | given
        if "device" in values:
            values["device"] = torch.device("cpu")
        outputs = op(**values)
        return outputs if isinstance(outputs, tuple) else (outputs,)

    with kernel_for(name, kernel) as op:
        yield call


@pytest.mark.quick
@pytest.mark.parametrize("name", RESULTS)
def test_a_result_that_holds_no_values_is_neither_reported_nor_compared(name, capfd):
    def program(is_b):
        Memory.differs_in(is_b)
        results = call()
        torch.ones(4).sum().item()
        return results

    with op_returning(name, RESULTS[name]) as call:
        record_kept(program, nan="any")
    assert capfd.readouterr().err == "" and findings("a.trace") == []
    found = diff()
    assert (found["first_difference"], found["incomplete"], found["healed"]) == (None, None, 0)
    [outputs] = [one["outputs"] for one in st.load("a.trace") if one["op"] == f"aten::{name}"]
    assert not any("norm" in outputs[position] for position in RESULTS[name])


@pytest.mark.parametrize("name", [name for name in RESULTS if 0 not in RESULTS[name]])
def test_the_first_result_of_such_an_op_still_counts(name):
    def program(is_b):
        values[0] = math.nan if is_b else 1.0
        call()[0].sum().item()

    values = [0.0]
    with op_returning(name, RESULTS[name] | {0: lambda: torch.tensor(values * 4)}) as call:
        record(program)
    assert first()[1:] == (name, name)
    assert [one["at"]["op"] for one in findings("b.trace")] == [f"aten::{name}"]


@pytest.mark.parametrize("name", ARGUMENTS)
def test_such_a_result_is_not_blamed_when_only_the_backward_op_is_traced(name):
    def program(is_b):
        values[0] = math.inf if is_b else 1.0
        call(**saved[is_b])[0].sum().item()

    values, saved = [0.0], []
    for is_b in False, True:
        Memory.differs_in(is_b)
        saved.append({argument: logsumexp(math.inf)() for argument in ARGUMENTS[name]})
    with op_returning(name, {0: lambda: torch.tensor(values * 4)}) as call:
        record(program)
    assert diff()["first_difference"]["equal_inputs"] is True
    [found] = findings("b.trace")
    assert found["message"].startswith(f"Inf was made by aten::{name}")


def padded_attention(query, key, value):
    scores = query.float() @ key.float().mT
    padding = (0, -query.size(-2) % 32)
    padded = torch.nn.functional.pad(scores.logsumexp(-1), padding, value=math.inf)
    return (scores.softmax(-1) @ value.float()).to(query.dtype), padded


def gradients_of_attention(gradient, query, key, value):
    weights, gradient = (query.float() @ key.float().mT).softmax(-1), gradient.float()
    of_weights = gradient @ value.float().mT
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
    parts = of_scores @ key.float(), of_scores.mT @ query.float(), weights.mT @ gradient
    return tuple(part.to(query.dtype) for part in parts)


@contextlib.contextmanager
def efficient_attention():
    name = "_scaled_dot_product_efficient_attention"
    with (
        kernel_for(name, lambda *given: (*padded_attention(*given[:3]), seed(), seed())) as op,
        kernel_for(f"{name}_backward", lambda *given: (*gradients_of_attention(*given[:4]), None)),
    ):
        yield lambda *parts: op(*parts, None, True)[0]


@contextlib.contextmanager
def an_extensions_attention():
    """The tracer knows nothing of these ops, and sees nothing inside them."""

    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(context, *parts):
            padded, mixed = torch.ops.extension.attend(*parts)
            context.save_for_backward(*parts, padded)
            return mixed

        @staticmethod
        def backward(context, gradient):
            return torch.ops.extension.attend_backward(gradient, *context.saved_tensors)

    with torch.library._scoped_library("extension", "FRAGMENT") as library:
        parts = "Tensor q, Tensor k, Tensor v"
        library.define(f"attend({parts}) -> (Tensor, Tensor)")
        library.define(f"attend_backward(Tensor g, {parts}, Tensor l) -> (Tensor, Tensor, Tensor)")
        quietly = st.no_trace()
        library.impl("attend", quietly(lambda *given: padded_attention(*given)[::-1]), "CPU")
        backward = quietly(lambda *given: gradients_of_attention(*given[:4]))
        library.impl("attend_backward", backward, "CPU")
        yield Attention.apply


def offloaded():
    return torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone)


@pytest.mark.parametrize("saving", [contextlib.nullcontext, offloaded])
@pytest.mark.parametrize("attention", [efficient_attention, an_extensions_attention])
def test_padding_neither_convicts_a_loss_scaler_nor_covers_for_a_real_nan(attention, saving):
    torch.manual_seed(0)
    project = torch.nn.Linear(16, 48)
    optimizer = torch.optim.SGD(project.parameters(), lr=1e-9)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**15)
    with attention() as attend, saving():
        with st.simple_trace(check=True, output="healthy.trace"):
            for _ in range(6):
                mixed = attend(*project(torch.randn(2, 2, 50, 16) * 2).half().chunk(3, -1))
                scaler.scale(mixed.float().sum()).backward()
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(project.parameters(), 1.0).item()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
        with st.simple_trace(check=True, output="faulty.trace"):
            mixed = attend(*project(torch.randn(2, 2, 50, 16)).chunk(3, -1))
            (mixed - mixed.detach()).sqrt().sum().backward()
            optimizer.step()
    assert scaler.get_scale() < 2.0**15 and findings("healthy.trace") == []
    assert [one["at"]["node"] for one in findings("faulty.trace")] == ["SqrtBackward0"]


def test_an_inf_in_a_second_result_counts_once_the_forward_pass_uses_it():
    x = torch.ones(1, 1, 5, 4)
    with an_extensions_attention(), st.simple_trace(check=True, output="run.trace"):
        padded, _ = torch.ops.extension.attend(x, x, x)
        weight = torch.ones(32, requires_grad=True)
        (weight * padded).tanh().sum().backward()
        torch.optim.SGD([weight], lr=1).step()
    [found] = findings("run.trace")
    assert (found["at"]["node"], found["certain"]) == ("MulBackward0", True)
    assert "0 * inf" in found["report"]


def test_an_overflow_in_attentions_backward_op_is_not_blamed_on_the_mask():
    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            return backward_op(grad_out_=gradient, attn_bias=mask)[0]

    name = "_scaled_dot_product_efficient_attention_backward"
    overflows = {0: lambda: torch.tensor([1, 1, 1, math.inf])}
    with (
        op_returning(name, overflows) as backward_op,
        st.simple_trace(nan=True, output="run.trace"),
    ):
        mask, x = torch.full((4,), -math.inf), torch.ones(4, requires_grad=True)
        Attention.apply(x).sum().backward()
        x.grad.norm().item()
    assert [one["at"]["op"] for one in findings("run.trace")] == [f"aten::{name}"]


def grouped_product(left, right, offsets, *others):
    result = Memory.unwritten(left.size(-2), right.size(-1))
    for group, (start, end) in enumerate(
        zip([0, *offsets.tolist()], offsets.tolist(), strict=False)
    ):
        if left.dim() == 2:
            result[start:end] = left[start:end] @ right[group]
        else:
            result[:, start:end] = left[group] @ right[:, start:end]
    return result


@contextlib.contextmanager
def rows_of_groups():
    with kernel_for("_grouped_mm", grouped_product) as op:
        yield lambda x, offsets: op(x, torch.ones(2, 4, 4), offsets)


@contextlib.contextmanager
def columns_of_groups():
    with kernel_for("_grouped_mm", grouped_product) as op:
        yield lambda x, offsets: op(torch.ones(2, 4, 4), x.t(), offsets).t()


def rows_of(name, first, offsets_name, shape):
    """An op that sums each row up to the last offset, as a stand-in for what it computes."""

    def result():
        x, offsets = given
        rows = Memory.unwritten(*x.shape)
        rows[: offsets[-1]] = x[: offsets[-1]].sum(1, keepdim=True)
        return rows.view(shape)

    def apply(call, x, offsets):
        given[:] = x, offsets
        return call(**{first: x, offsets_name: offsets})[0].view(x.shape)

    @contextlib.contextmanager
    def op():
        with op_returning(name, {0: result}) as call:
            yield lambda x, offsets: apply(call, x, offsets)

    given = []
    return pytest.param(op, id=name)


with_offsets = pytest.mark.parametrize(
    "layer",
    [
        rows_of_groups,
        columns_of_groups,
        rows_of("_scaled_grouped_mm", "self", "offs", (8, 4)),
        rows_of("_flash_attention_forward", "query", "cum_seq_q", (8, 2, 2)),
        rows_of("_flash_attention_backward", "grad_out", "cum_seq_q", (8, 2, 2)),
        rows_of("_efficient_attention_forward", "query", "cu_seqlens_q", (1, 8, 2, 2)),
        rows_of("_cudnn_attention_forward", "query", "cum_seq_q", (8, 2, 2)),
    ],
)


def two_layers(apply, x):
    """Of the eight rows, five are in use."""
    offsets = torch.tensor([2, 5], dtype=torch.int32)
    return apply(torch.nn.functional.silu(apply(x, offsets)), offsets)


@with_offsets
def test_rows_past_the_last_offset_are_no_finding_and_no_difference(layer, capfd):
    def program(is_b, factor=1):
        Memory.differs_in(is_b)
        used = two_layers(apply, torch.ones(8, 4))[:5].clone()
        used.mul(1 + factor * is_b).sum().item()

    with layer() as apply:
        record(lambda is_b: program(is_b, 0), nan="any")
        assert capfd.readouterr().err == "" and findings("a.trace") == []
        assert (diff()["first_difference"], diff()["incomplete"]) == (None, None)
        record(program)
    assert first() == ("argument", "mul.Tensor", "mul.Tensor")


@pytest.mark.parametrize("kind", ["weights", "other_op", "argument"])
def test_a_real_difference_is_found_among_values_that_were_computed_from_those_rows(kind):
    def program(is_b):
        Memory.differs_in(is_b)
        differs = kind if is_b else None
        offsets = torch.tensor([2, 5], dtype=torch.int32)
        hidden = apply(torch.ones(8, 4), offsets).mul(3 if differs == "argument" else 2)
        hidden = hidden.sqrt() if differs == "other_op" else hidden.log()
        hidden.mm(weights[differs == "weights"])[:5].sum().item()

    weights = [torch.full((4, 4), number, requires_grad=True) for number in (1.0, 2.0)]
    with rows_of_groups() as apply:
        record(program)
    assert first()[0] == kind


@with_offsets
def test_a_program_that_uses_those_rows_is_told_so(layer):
    def program(is_b):
        Memory.differs_in(is_b)
        two_layers(apply, torch.ones(8, 4)).sum().item()

    with layer() as apply:
        record(program)
    [found] = findings("a.trace")
    assert found["certain"] and "NaN came from uninitialised memory" in found["message"]
    assert "past its last offset, which is 5" in found["report"]
    assert "in part unwritten" in diff()["incomplete"]


@with_offsets
def test_an_overflow_in_the_rows_before_is_not_blamed_on_them(layer):
    Memory.differs_in(False)
    with layer() as apply, st.simple_trace(check=True, output="run.trace"):
        two_layers(apply, torch.full((8, 4), 5e37))[:5].sum().item()
    [found] = findings("run.trace")
    assert "was made by" in found["message"] and "overflow" in found["report"]
