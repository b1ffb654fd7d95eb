"""Finding where two runs part. The programs in diff_cases/ are model-labelled."""

import contextlib
import re
import threading
from pathlib import Path

import pytest
import torch
import torch_simple_trace as st
from diffing import CASES, X, diff, first, record, record_kept, record_script, untraced
from harness import PROGRAMS, command, line_of, long_limit, torchrun
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


def harmless(x):
    """Ops that change no value, such as porting or debugging a model adds."""
    print(x.abs().mean().item(), x.std())
    return x.t().contiguous().t().contiguous().clone().double().float().view(-1).view(x.shape)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("case", "flags", "kind", "op", "text"),
    [
        (
            "ported_patch_encoder",
            [],
            "argument",
            "native_layer_norm",
            "eps is 1e-06 in a and 1e-05",
        ),
        (
            "rotary_positions_mixed_precision",
            ["--rtol", "0.05"],
            "amplified",
            "cos",
            "How the relative distance grows",
        ),
    ],
)
def test_case(case, flags, kind, op, text):
    script = CASES / f"{case}.py"
    record_script(script)
    assert first(*flags) == (kind, op, op)
    found = diff(*flags)["first_difference"]
    assert found["equal_inputs"] and found["b"]["line"] == line_of("# they part", script)
    shown = command("diff", "a.trace", "b.trace", *flags, check=False).stdout
    assert text in shown and shown.count("# they part") == 2


def overwrite(x, b):
    if b:
        x[2:4].mul_(1.5)
    return x


def other_draw(x, b):
    if b:
        torch.rand(1)
    return functional.dropout(x)


def same_call(x, b):
    result = x.new_empty(x.shape)

    def fill(x):
        with st.no_trace():
            return result.copy_(x + b)

    with torch.library._scoped_library("diff_test", "FRAGMENT") as library:
        library.define("kernel(Tensor x) -> Tensor")
        library.impl("kernel", fill, "CPU")
        return torch.ops.diff_test.kernel(x)


CHANGES = [
    (lambda x, b: x + torch.tensor([1.0 + b]), ("input", "lift_fresh", "lift_fresh")),
    (lambda x, b: x @ untraced(lambda: X + b), ("input", "mm", "mm")),
    (
        lambda x, b: functional.linear(x, untraced(lambda: nn.Parameter(X + b))),
        ("weights", "mm", "mm"),
    ),
    (other_draw, ("random", "bernoulli_.float", "bernoulli_.float")),
    (lambda x, b: x.softmax(int(b)), ("argument", "_softmax", "_softmax")),
    (lambda x, b: x.repeat(2, 1)[b : 16 + b], ("argument", "slice.Tensor", "slice.Tensor")),
    (overwrite, ("overwritten", "mm", "mul_.Tensor")),
    (lambda x, b: x.relu_() if b else x, ("overwritten", "mm", "relu_")),
    (lambda x, b: x * 1.01 if b else x, ("other_op", "mm", "mul.Tensor")),
    (lambda x, b: x if b else x[:1].expand(16, 16), ("other_op", "slice.Tensor", "mm")),
    (lambda x, b: x.half().float() if b else x, ("other_op", "mm", "_to_copy")),
    (lambda x, b: x.flip(0) if b else x, ("other_op", "mm", "flip")),
    (lambda x, b: x.relu() if b else functional.gelu(x), ("other_op", "gelu", "relu")),
    (lambda x, b: x + [x.cos(), x.sin()][b], ("other_tensor", "add.Tensor", "add.Tensor")),
    (same_call, ("same_call", "kernel", "kernel")),
]


@pytest.mark.quick
@pytest.mark.parametrize(("change", "expected"), CHANGES, ids=["-".join(e) for _, e in CHANGES])
@pytest.mark.parametrize("noisy", [False, True])
def test_kinds_are_told_apart(change, expected, noisy):
    def program(b):
        x = (X @ X).tanh()
        x = change(harmless(x) if b and noisy else x, b)
        (x @ X).sigmoid().sum().item()

    record(program)
    assert first() == expected
    if expected[0] != "other_op":
        equal = expected[0] in ("random", "argument", "same_call")
        assert diff()["first_difference"]["equal_inputs"] == equal


def scratch(x, b):
    buffer = torch.empty(20, 16)
    buffer.numpy()[:] = b
    buffer.index_copy_(0, torch.arange(16), x)
    (buffer * 2).sum()
    return buffer[:16]


def in_threads(x, b):
    results = {}
    for n in [1, 2, 3][:: -1 if b else 1]:
        thread = threading.Thread(target=lambda n=n: results.update({n: (x * n).sin()}))
        thread.start()
        thread.join()
    return results[1] + results[2] + results[3]


def loads_weights(x, b):
    torch.manual_seed(b)
    layer = nn.Linear(16, 16, bias=False)
    layer.load_state_dict({"weight": X})
    return layer(x)


def recomputes(x, b):
    weight = X.clone().requires_grad_()

    def block(x):
        return (x @ weight).sin().cos()

    (checkpoint(block, x, use_reentrant=False) if b else block(x)).sum().backward()
    return weight.grad


@pytest.mark.quick
@pytest.mark.parametrize(
    "change",
    [
        lambda x, b: harmless(x) if b else x,
        lambda x, b: x if b else harmless(x),
        lambda x, b: x + x if b else x * 2,
        lambda x, b: x + (x + 9 + b).clamp(max=1),
        lambda x, b: torch.cat([x, x + b])[:16],
        lambda x, b: (x + b).copy_(x),
        lambda x, b: functional.layer_norm(x * (1 + b), [16], eps=0),
        scratch,
        in_threads,
        loads_weights,
        recomputes,
    ],
)
@pytest.mark.parametrize("then_differs", [False, True])
def test_what_is_harmless_or_heals_is_no_finding(change, then_differs):
    def program(b):
        x = change((X @ X).tanh(), b)
        functional.leaky_relu(x @ X, 0.1 + (b and then_differs)).sum().item()

    record(program)
    assert first() == (("argument", "leaky_relu", "leaky_relu") if then_differs else None)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (lambda b: X.exp().add(b), ("argument", "add.Tensor", "add.Tensor")),
        (lambda b: X.exp().sin() if b else X.exp().cos(), ("other_op", "cos", "sin")),
        (
            lambda b: torch.rand(2, generator=torch.manual_seed(b)),
            ("random", *["rand.generator"] * 2),
        ),
        (
            lambda b: nn.BatchNorm1d(16, momentum=0.1 + b / 2)(X).sum(),
            ("argument", *["native_batch_norm"] * 2),
        ),
    ],
)
def test_a_final_result_is_a_finding(program, expected):
    record(program)
    assert first() == expected


@pytest.mark.parametrize("rate", [0.1, 0.2])
def test_a_foreach_optimizer_is_compared_with_a_loop_item_by_item(rate):
    def program(b):
        model = nn.Sequential(nn.Linear(16, 8), nn.Linear(8, 8))
        optimizer = torch.optim.Adam(model.parameters(), rate if b else 0.1, foreach=b)
        for _ in range(3):
            model(X).square().sum().backward()
            optimizer.step()

    record(program)
    assert first() == (
        None if rate == 0.1 else ("argument", "addcdiv_", "_foreach_addcdiv_.ScalarList")
    )


def test_an_op_that_raises_in_one_run_is_a_finding():
    def program(b):
        with contextlib.suppress(IndexError):
            X.exp().cumsum(2 * b).sum()

    record(program)
    assert first() == ("argument", "cumsum", "cumsum")
    assert "out of range" in diff()["first_difference"]["b"]["error"]


def attention(b, fault=lambda x: x):
    q, k, v = (torch.randn(2, 4, 8, 8) for _ in range(3))
    if b:
        mixed = (q @ k.mT / 8**0.5).softmax(-1) @ v
    else:
        mixed = functional.scaled_dot_product_attention(q, k, v)
    result = fault(mixed.transpose(1, 2).flatten(2) @ torch.randn(32, 8)).tanh()
    print(result, result.mean().item() * 0, result[0, 0, 0].item())


def test_fused_and_written_out_attention_agree_within_rounding():
    record(attention)
    assert first("--rtol", "1e-4") is None
    assert first()[0] == "other_op"


@pytest.mark.quick
@pytest.mark.parametrize("fault", [torch.neg, lambda x: x.roll(1)], ids=["neg", "roll"])
def test_a_tolerance_sees_what_norms_cannot(fault):
    record(lambda b: attention(b, fault if b else lambda x: x))
    kind, _, op = first("--rtol", "0.05")
    assert kind == "other_op" and op in ("neg", "roll")


def train(steps, fault_at=None, dtype=None):
    layers = [nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0) for _ in range(2)]
    model = nn.Sequential(*layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(steps):
        layers[1].norm1.eps = 0.5 if step == fault_at else 1e-5
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            output = model(torch.randn(8, 4, 16))
        if torch.is_grad_enabled():
            optimizer.zero_grad()
            (output.float() * X[0]).mean().backward()
            optimizer.step()


def test_bfloat16_stays_near_float32_until_a_fault():
    with torch.no_grad():
        record(lambda b: train(3, fault_at=2 if b else None, dtype=torch.bfloat16 if b else None))
    found = diff("--rtol", "0.05")
    where = [found["first_difference"]["b"][key] for key in ("op", "module", "step")]
    assert where == ["aten::native_layer_norm", "Sequential.1.norm1", 2]
    assert 1e-3 < found["growth"][0]["distance"] < 1e-2
    beyond = [rise["module"] for rise in found["growth"] if rise["distance"] > 0.05]
    assert beyond[0] == "Sequential.1.norm1"


def test_growth_has_no_step_if_none_was_recorded():
    record_kept(lambda b: X * (2 if b else 1), where=False)
    assert [rise["step"] for rise in diff("--rtol", "0.05")["growth"]] == [None]


@long_limit
@pytest.mark.parametrize("scale", [1, 2])
def test_eager_against_compiled(scale):
    def model(x, scale):
        return ((x @ X).tanh().add(1).mul(scale) @ X).relu().sum(0)

    torch.compiler.reset()
    record(lambda b: (torch.compile(model)(X, scale) if b else model(X, 1)).tolist())
    found = first("--rtol", "1e-3")
    assert found is None if scale == 1 else found[0] == "other_op" and "fused" in found[2]


def test_recordings_that_keep_has_trimmed_are_compared_from_a_common_step():
    record(lambda b: train(20 + b, fault_at=19 if b else None), keep="1MB")
    found = diff()
    assert found["first_difference"]["a"]["step"] == 19 and "keep" in found["notes"][0]
    assert first()[1] == "native_layer_norm"


@pytest.mark.quick
def test_a_cut_recording_is_compared_as_far_as_it_goes():
    record(lambda b: train(3, fault_at=2 if b else None))
    whole = Path("b.trace").read_bytes()
    Path("b.trace").write_bytes(whole[: len(whole.replace(bytes(64), b"")) // 3])
    done = command("diff", "a.trace", "b.trace", check=False)
    assert done.returncode == 3 and "cut short" in done.stderr and "as far as b goes" in done.stdout


@pytest.mark.parametrize("norms", [False, True])
def test_recordings_without_hashes_are_compared_with_a_note(norms):
    def program(b):
        x = harmless(X.exp()) * 0 + X if b and norms else X.exp().clone() * 0 + X
        print(b and x.max().item())
        functional.layer_norm(x, [16], eps=1e-5 + b).sum()

    record(program, hashes=False, norms=norms)
    assert first() == ("argument", "native_layer_norm", "native_layer_norm")
    assert ("extremes" if norms else "structure") in diff()["not_checked"][0]["reason"]
    assert first(paths=["a.trace"] * 2) is None
    refused = command("diff", "a.trace", "b.trace", "--rtol", "0.1", check=False)
    assert refused.returncode == 2 and "needs hashes" in refused.stderr


def test_unrelated_runs_are_called_so():
    record(lambda b: train(1) if b else nn.Conv2d(3, 5, 3)(torch.ones(1, 3, 9, 9)).relu().max())
    assert first()[0] == "unrelated"
    assert "unrelated" in command("diff", "a.trace", "b.trace", check=False).stdout


@pytest.mark.quick
@pytest.mark.parametrize("rtol", ["-1", "nan", "much"])
def test_a_bad_tolerance_is_refused(rtol):
    done = command("diff", "a.trace", "b.trace", f"--rtol={rtol}", check=False)
    assert done.returncode == 2 and "--rtol" in done.stderr


@pytest.mark.quick
def test_ranks_that_disagree_on_a_collective():
    torchrun(PROGRAMS / "mismatched_collectives.py", warm="compiler")

    def ranks(name):
        return {"paths": (f"{name}.rank0.trace", f"{name}.rank1.trace")}

    assert diff(**ranks("agree"))["notes"] == ["ranks 0 and 1 agree on all 2 collective(s)"]
    assert first(**ranks("agree")) is None
    assert first(**ranks("shape")) == ("collective", "allreduce_", "allreduce_")
    assert first(**ranks("order")) == ("collective", "allreduce_", "broadcast_")
    assert first(**ranks("missing")) == ("collective", "allreduce_", "cos")
    assert "agree on the first 1" in diff(**ranks("shape"))["notes"][0]


@pytest.mark.sweep
@long_limit
def test_changes_planted_in_distilgpt2_are_named():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    blocks, tokens = model.transformer.h, torch.arange(100, 116)[None]

    def run(name):
        torch.manual_seed(0)
        model.zero_grad()
        with st.simple_trace(hashes=True, output=name):
            model(tokens, labels=tokens).loss.backward()

    def changes_output(module, change):
        return module.register_forward_hook(lambda module, inputs, output: change(output))

    @contextlib.contextmanager
    def changes(owner, name, value):
        old = getattr(owner, name)
        setattr(owner, name, value)
        yield
        setattr(owner, name, old)

    run("a.trace")
    run("same.trace")
    assert diff(paths=("a.trace", "same.trace"))["only_in_b"] == 0
    changes_output(blocks[0].ln_1, lambda x: harmless(x[0])[None].contiguous())
    weight = nn.Parameter(blocks[4].mlp.c_fc.weight.detach().clone().fill_diagonal_(0))
    planted = [
        (lambda: changes(blocks[3].ln_2, "eps", 1e-6), "argument", "layer_norm", "h.3.ln_2"),
        (lambda: changes(blocks[4].mlp.c_fc, "weight", weight), "weights", "addmm", "h.4.mlp.c_fc"),
        (lambda: changes(blocks[2].mlp, "act", nn.ReLU()), "other_op", "relu", "h.2.mlp.act"),
        (
            lambda: changes_output(blocks[5].ln_1, lambda x: x.clamp_(-3, 3)),
            "overwritten",
            "clamp_",
            "h.5.ln_1",
        ),
        (
            lambda: changes_output(blocks[1].mlp.act, lambda x: (torch.rand(1), x)[1]),
            "random",
            "bernoulli",
            "h.1.mlp.dropout",
        ),
    ]
    for number, (plant, kind, op, module) in enumerate(planted):
        with plant():
            run(f"{number}.trace")
        found = diff(paths=("a.trace", f"{number}.trace"))["first_difference"]
        b = found["b"]
        assert (found["kind"], op in b["op"], b["module"].endswith(module)) == (kind, True, True), b
        line = Path(b["file"]).read_text().splitlines()[b["line"] - 1]
        assert re.search(r"ln_2|addmm|self\.act|clamp_|dropout", line)
