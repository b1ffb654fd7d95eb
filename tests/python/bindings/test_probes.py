"""Probes say the same in eager mode and under every backend, once for each call."""

import collections
import functools
import logging
import re

import pytest
import torch
import torch_simple_trace as st
from harness import PROGRAMS, command, line_of, long_limit, python, torchrun
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

BACKENDS = [None, "eager", "aot_eager", "inductor"]
WITHOUT_INDUCTOR = BACKENDS[:3]


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.fixture
def printed(capsys):
    return lambda: capsys.readouterr().out.splitlines()


def compiled(function, backend, **options):
    if backend is None:
        return function
    counter = CompileCounterWithBackend(backend)
    result = torch.compile(function, backend=counter, fullgraph=True, **options)
    result.counter = counter
    return result


def compilations(function):
    return function.counter.frame_count if hasattr(function, "counter") else 1


@long_limit
@pytest.mark.parametrize("backend", BACKENDS)
def test_each_probe_fires_once_a_call_in_program_order(printed, backend):
    seen = []

    def model(x):
        y = x * 2
        st.print("y: {} of {size}, {}", y, x.dtype, size=y.shape)
        st.log_tensor(y, "y")
        z = y * 3
        st.debug_grad_log(y, z)
        st.tap(z, forward=lambda t: seen.append(t), backward=lambda g: seen.append(g))
        st.print("done")
        return (z * 4).sum()

    model = compiled(model, backend, dynamic=True)
    for size in 4, 9:
        model(torch.ones(size, requires_grad=True)).backward()
        root = size**0.5
        assert printed() == [
            f"y: {torch.full((size,), 2.0)} of torch.Size([{size}]), torch.float32",
            f"[y][fwd] shape=({size},), norm={2 * root:.4f}",
            "done",
            f"[y][bwd] grad_norm={12 * root:.4f}",
            f"[bwd] t0_grad_norm={12 * root:.4f} t1_grad_norm={4 * root:.4f}",
        ]
    assert [tensor.tolist() for tensor in seen] == [[6] * 4, [4] * 4, [6] * 9, [4] * 9]
    assert compilations(model) == 1


@long_limit
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_parameters_gradient_is_whole_and_its_hooks_do_not_pile_up(printed, backend):
    weight = nn.Parameter(torch.ones(4))

    def model(x):
        st.log_tensor(weight, "w")
        st.log_tensor(x, "x")
        return (x * weight).sum()

    model = compiled(model, backend)
    for _ in range(3):
        model(torch.ones(4, requires_grad=True) * 1)
        x = torch.ones(4, requires_grad=True) * 1
        (model(x) + 2 * weight.sum() + 4 * x.sum()).backward()
        backward = sorted(line for line in printed() if "bwd" in line)
        assert backward == ["[w][bwd] grad_norm=6.0000", "[x][bwd] grad_norm=10.0000"]
        assert not weight._backward_hooks
    weight.sum().backward()
    assert printed() == []


@long_limit
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_does_not_repeat_a_probe(printed, backend, reentrant):
    def block(x):
        y = x.exp()
        st.log_tensor(y, "y")
        return y * y

    model = compiled(lambda x: checkpoint(block, x, use_reentrant=reentrant).sum(), backend)
    model(torch.zeros(4, requires_grad=True)).backward()
    assert printed() == ["[y][fwd] shape=(4,), norm=2.0000", "[y][bwd] grad_norm=4.0000"]


@pytest.mark.quick
@pytest.mark.parametrize("backend", WITHOUT_INDUCTOR)
def test_a_view_that_is_changed_in_place_later_has_its_gradient(printed, backend):
    def model(x):
        y = (x * 1).view(2, 2)
        st.log_tensor(y, "y")
        return y.relu_().sum() * 3

    compiled(model, backend)(torch.tensor([1.0, -1, -1, -1], requires_grad=True)).backward()
    assert printed()[1:] == ["[y][bwd] grad_norm=3.0000"]


def test_a_gradient_that_may_be_a_part_says_so(printed):
    def model(x):
        y = (x * 2).view(2, 2)
        st.log_tensor(y, "y")
        return y, y.t(), y.sum()

    with pytest.warns(UserWarning, match="may be partial"):
        y, _, total = compiled(model, "aot_eager")(torch.ones(4, requires_grad=True))
    (y.sum() + total).backward()
    assert printed()[1].endswith(" (partial)")


def test_an_output_that_a_graph_also_uses_has_a_partial_gradient_outside(printed):
    def model(x):
        y = x * 2
        return y, y * 3

    model = compiled(model, "aot_eager")
    for uses_both, mark in (False, ""), (True, " (partial)"):
        y, z = model(torch.ones(4, requires_grad=True))
        st.log_tensor(y, "y")
        (y + z if uses_both else y).sum().backward()
        assert printed()[1:] == [f"[y][bwd] grad_norm=2.0000{mark}"]


@pytest.mark.quick
@pytest.mark.parametrize("backend", WITHOUT_INDUCTOR)
def test_a_tensor_without_a_gradient_is_not_passed_over_in_silence(printed, backend):
    def model(x):
        used, unused = x * 1, x * 2
        st.debug_grad_log(used, unused)
        st.debug_grad_log(x.detach())
        return used.sum()

    with pytest.warns(UserWarning, match="no tensor that requires a gradient"):
        compiled(model, backend)(torch.ones(4, requires_grad=True)).backward()
    assert printed() == ["[bwd] t0_grad_norm=2.0000 t1_grad_norm=None"]


@long_limit
@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_numbers_that_change_do_not_recompile_each_time(printed, backend):
    def model(x, step, rate):
        st.print("{} {:.2f}", step, rate)
        return x + 1

    model = compiled(model, backend)
    for step in range(2, 8):
        model(torch.ones(2), step, step / 4)
    assert printed() == [f"{step} {step / 4:.2f}" for step in range(2, 8)]
    assert compilations(model) <= 2


@pytest.mark.quick
def test_tap_calls_the_very_function_that_it_was_given():
    class Keeper:
        def __init__(self):
            self.kept = []

        def keep(self, tensor, name="method"):
            self.kept.append((name, tensor.item()))

    def model(x, keeper, callback):
        st.tap(x + 1, keeper.keep)
        st.tap(x + 2, functools.partial(keeper.keep, name="partial"))
        st.tap(x + 3, callback)
        return x * 2

    def callback_for(keeper):
        return lambda tensor: keeper.keep(tensor, "closure")

    model = compiled(model, "aot_eager")
    for keeper in Keeper(), Keeper():
        callback = callback_for(keeper)
        for _ in range(3):
            model(torch.zeros(()), keeper, callback)
        assert keeper.kept == [("method", 1), ("partial", 2), ("closure", 3)] * 3
    assert compilations(model) == 2


@long_limit
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_logger_makes_real_records_and_follows_its_level(caplog, backend):
    def model(x):
        loss = x.sum()
        st.get_logger("probes.model").info("loss %.1f, shape %s", loss, x.shape)  # logs
        return loss * 2

    model = compiled(model, backend)
    for level in logging.WARNING, logging.INFO, logging.INFO, logging.ERROR:
        with caplog.at_level(level, "probes"):
            model(torch.ones(3))
    records = [record for record in caplog.records if record.name == "probes.model"]
    assert [(r.getMessage(), r.levelname, r.pathname, r.lineno, r.funcName) for r in records] == [
        ("loss 3.0, shape torch.Size([3])", "INFO", __file__, line_of("# logs", __file__), "model")
    ] * 2


@pytest.mark.quick
def test_a_logger_call_below_its_level_adds_nothing_to_the_graph():
    logger = st.get_logger("probes.quiet")
    logger.setLevel(logging.INFO)

    def model(x):
        logger.debug("%s", x)
        return x.sin()

    model = compiled(model, "eager")
    model(torch.ones(3))
    assert model.counter.op_count == 1


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize(
    ("probe", "error", "message"),
    [
        (lambda x: st.print("{} {}", x), ValueError, "does not fit its 1 argument"),
        (lambda x: st.print("x:", x), ValueError, "left over"),
        (lambda x: st.print(x), TypeError, "needs a format string first, but got Tensor"),
        (lambda x: st.log_tensor([x], "x"), TypeError, "needs a tensor, but got list"),
        (lambda x: st.debug_grad_log(x, 3), TypeError, "needs tensors, but got int"),
        (lambda x: st.tap(None, print), TypeError, "needs a tensor, but got NoneType"),
        (lambda x: st.tap(x), Exception, "needs a function"),
        (lambda x: st.get_logger().error("%s %s", x), ValueError, "does not fit its 1 argument"),
    ],
)
def test_bad_input_is_refused(backend, probe, error, message):
    def model(x):
        probe(x)
        return x + 1

    with pytest.raises(error, match=message):
        compiled(model, backend)(torch.ones(2))


def test_where_a_probe_cannot_work_it_says_so():
    def branch(x):
        st.log_tensor(x, "x")
        return x.sin()

    def closes_over_a_result(x):
        y = x + 1
        st.tap(x, lambda tensor: print(tensor + y))
        return y

    x = torch.ones(2)
    with pytest.raises(Exception, match=r"cannot work inside torch\.cond"):
        compiled(lambda x: torch.cond(x.sum() > 0, branch, torch.cos, (x,)), "aot_eager")(x)
    with pytest.raises(Exception, match="closes over a value made in the compiled code"):
        compiled(closes_over_a_result, "eager")(x)
    if hasattr(torch.jit, "trace"):
        with pytest.warns(UserWarning, match=r"left out of a torch\.jit\.trace"):
            torch.jit.trace(branch, x)
    with pytest.warns(UserWarning, match="left out of a graph"):
        torch.fx.experimental.proxy_tensor.make_fx(branch)(x)


def test_probes_see_through_vmap_and_grad(printed):
    def model(x):
        y = x * 2
        st.log_tensor(y, "y")
        return y.sum()

    torch.vmap(torch.func.grad(model))(torch.ones(4, 1))
    assert printed() == ["[y][fwd] shape=(4, 1), norm=4.0000", "[y][bwd] grad_norm=2.0000"]


@pytest.mark.quick
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_what_a_probe_prints_is_in_the_trace_and_its_own_ops_are_not(traced, recorded, backend):
    def model(x):
        st.log_tensor(x + 1, "é")
        return x * 2

    model, x = compiled(model, backend), torch.ones(4)
    with traced() as lines:
        model(x)
    with recorded() as calls:
        model(x)
    text = "[é][fwd] shape=(4,), norm=4.0000"
    assert [line.arguments for line in lines if line.arguments] == [f'text=["{text}"]']
    assert [c["inputs"] for c in calls if c["op"] == "simple_trace::printed"] == [[[text]]]
    assert text in command("show", "run.trace").stdout
    assert not [call for call in calls if "norm" in call["op"]]


@pytest.mark.quick
def test_debug_prints_follow_install_and_remove_on_a_model_that_is_compiled_already(printed):
    layers = collections.OrderedDict(up=nn.Linear(2, 2), act=nn.ReLU(inplace=True))
    model, x = torch.compile(nn.Sequential(layers), backend="aot_eager"), torch.ones(1, 3, 2)
    model(x)
    handle = st.install_debug_prints(model)
    model(x).sum().backward()
    tags = sorted(line.split()[0] for line in printed())
    paths = "Sequential.act", "Sequential.up", "Sequential"
    assert tags == [f"[{path}][{way}]" for path in paths for way in ("bwd", "fwd")]
    handle.remove()
    model(x).sum().backward()
    assert printed() == [] and not any(module._forward_hooks for module in model.modules())


@long_limit
def test_two_ranks_show_their_own_shards_and_start_no_collective():
    lines = torchrun(PROGRAMS / "distributed_probes.py", warm="compiler").stdout.splitlines()
    for backend in BACKENDS:
        tag = re.compile(rf"\b{backend}/")
        assert sorted(tag.sub("", line) for line in lines if tag.search(line)) == [
            "[rank 0] [y][bwd] grad_norm=6.0000",
            "[rank 0] [y][fwd] shape=(4,), norm=4.0000",
            "[rank 1] [y][bwd] grad_norm=6.0000",
            "[rank 1] [y][fwd] shape=(4,), norm=8.0000",
            "[rank 1] only tensor([4., 4., 4., 4.])",
        ]
    assert lines.count("collectives 0") == 2


@long_limit
@pytest.mark.sweep
def test_every_layer_of_a_compiled_distilgpt2_reports_what_eager_mode_does():
    done = python(
        """
        import torch, torch_simple_trace as st
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", n_layer=2).eval()
        tokens = torch.arange(100, 108)[None]
        model.loss_type = "ForCausalLM"  # or transformers' own warning breaks the graph
        st.install_debug_prints(model)
        for run in model, torch.compile(model, fullgraph=True):
            print("next")
            run(tokens, labels=tokens, use_cache=False).loss.backward()
    """,
        warm="models",
    )
    pattern = re.compile(r"^(\S+) .*norm=(\S+)$", re.MULTILINE)
    eager, inductor = (sorted(pattern.findall(text)) for text in done.stdout.split("next")[1:])
    assert len(eager) > 60 and "[GPT2LMHeadModel.transformer.h.1.mlp.act][bwd]" in dict(eager)
    assert [tag for tag, _ in inductor] == [tag for tag, _ in eager]
    expected = [float(norm) for _, norm in eager]
    assert [float(norm) for _, norm in inductor] == pytest.approx(expected, rel=1e-3, abs=2e-4)
