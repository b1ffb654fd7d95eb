"""What the diff says about the cause of a difference."""

import copy

import pytest
import torch
from diffing import CASES, X, diff, first, record, record_kept, record_script, report, untraced
from harness import command, line_of
from torch import nn
from torch.nn import functional

Q, K, V = torch.randn(3, 1, 4, 8, 16, generator=torch.Generator().manual_seed(0))
W = torch.randn(64, 64, generator=torch.Generator().manual_seed(1))


def explanation(*flags):
    return diff(*flags)["first_difference"]["explanation"]


def by_hand(scale=0.25, causal=False, dropout=0.0):
    scores = Q @ K.mT * scale
    if causal:
        scores = scores.masked_fill(torch.ones(8, 8, dtype=torch.bool).triu(1), -torch.inf)
    return functional.dropout(scores.softmax(-1), dropout) @ V


def fused(**options):
    return functional.scaled_dot_product_attention(Q, K, V, **options)


def merged(heads):
    return heads.transpose(1, 2).reshape(1, 8, 64) @ W


@pytest.mark.quick
@pytest.mark.parametrize("copied", [False, True])
def test_a_forgotten_transpose_is_a_permutation(copied):
    def program(b):
        heads = by_hand() if b else fused().transpose(1, 2)
        heads = heads.reshape(1, 8, 64)
        return (heads.clone() if copied else heads) @ W

    record(program)
    found = diff("--rtol", "1e-4")["first_difference"]
    assert found["permuted"] and not found["equal_inputs"]
    said = report("--rtol", "1e-4")
    assert "permuted" in said and "equal within the tolerance" not in said


@pytest.mark.parametrize("change", [lambda x: x * 1.000001, torch.neg, lambda x: x + X.T / 10])
def test_other_numbers_are_not_called_permuted(change):
    record(lambda b: (change(X.exp()) if b else X.exp()) @ X)
    assert not diff()["first_difference"]["permuted"]


def test_views_agree_whatever_the_layout_of_their_bases():
    images = Q.contiguous(memory_format=torch.channels_last)
    record_kept(lambda b: ((images * 1.000001) if b else Q * 1.0).permute(0, 2, 3, 1)[0, 1:].sin())
    found = diff("--rtol", "1e-4")
    assert found["first_difference"] is None and not found["healed"] and not found["incomplete"]


@pytest.mark.parametrize(
    ("a", "b", "text"),
    [
        (fused, lambda: by_hand(dropout=0.1), "only b draws random numbers (aten::dropout at"),
        (lambda: by_hand(dropout=0.1), fused, "only a draws random numbers (aten::dropout at"),
        (fused, lambda: fused(dropout_p=0.1), "dropout_p is 0.0 in a and 0.1 in b"),
        (lambda: fused(is_causal=True), by_hand, "only a applies a mask (is_causal of"),
        (fused, lambda: by_hand(causal=True), "only b applies a mask"),
        (fused, lambda: by_hand(scale=0.125), "only a has scale=0.25"),
        (lambda: fused(is_causal=True), lambda: by_hand(0.125, True), "only b has other=0.125"),
    ],
)
def test_what_only_one_side_of_a_fused_op_has_is_named(a, b, text):
    record(lambda is_b: merged(b() if is_b else a()).sum().item())
    said = explanation("--rtol", "1e-4")
    assert text in said
    assert ("mask" in said) == ("mask" in text) and ("scale=" in said) == ("25" in text)


def test_the_constant_of_a_norm_written_out_is_named():
    def by_hand(x):
        x = x - x.mean(-1, keepdim=True)
        return x * (x.square().mean(-1, keepdim=True) + 1e-2).rsqrt()

    record(lambda b: ((by_hand(X) if b else functional.layer_norm(X, [16])) @ X).tolist())
    said = explanation("--rtol", "1e-4")
    assert "only a has eps=1e-05" in said and "only b has other=0.01" in said


def network():
    return nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4))


def test_a_parameter_that_was_changed_unseen():
    def program(b):
        model = untraced(network)
        untraced(lambda: model[2].weight.data.add_(b))
        return model(X)

    record(program)
    found = diff()["first_difference"]
    assert (found["kind"], found["parameter"]) == ("weights", "Sequential.2.weight")
    assert found["last_written_by"] == [None, None] and "in b, by no traced op" in report()


@pytest.mark.parametrize(
    ("change", "writers"),
    [
        (lambda weight, b: b and nn.init.orthogonal_(weight), ["uniform_", "mul_.Tensor"]),
        (lambda weight, b: weight.data.copy_(untraced(lambda: X[:4] + b)), ["copy_", "copy_"]),
        (lambda weight, b: nn.init.normal_(weight, std=1 + b), ["normal_", "normal_"]),
    ],
)
def test_a_parameter_is_named_with_the_op_that_last_wrote_it(change, writers):
    def program(b):
        model = network()
        change(model[2].weight, b)
        return model(X)

    record(program)
    found = diff()["first_difference"]
    assert found["parameter"] == "Sequential.2.weight" and "Sequential.2.weight" in report()
    assert [writer["op"].split("::")[1] for writer in found["last_written_by"]] == writers


def test_a_run_that_is_resumed_without_its_scheduler():
    script = CASES / "resume_without_scheduler.py"
    record_script(script)
    found = diff()["first_difference"]
    assert (found["a"]["step"], found["b"]["step"], found["b"]["op"]) == (5, 1, "aten::mul_.Tensor")
    assert found["b"]["line"] == line_of("optimizer.step()", script)
    assert "other is 0.9995 in a and 0.9998" in found["explanation"]


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize(
    ("forgotten", "expected"),
    [
        (None, None),
        ("optimizer", "the step of Sequential.0.weight"),
        ("position", "index is 40 in a and 0 in b"),
    ],
)
def test_a_late_checkpoint_is_found_by_its_weights(forgotten, expected, foreach):
    saved, batches = {}, torch.randn(43, 8, 16)

    def program(b):
        torch.manual_seed(b)
        model = network()
        optimizer = torch.optim.Adam(model.parameters(), foreach=foreach)
        if b:
            model.load_state_dict(saved["model"])
        if b and forgotten != "optimizer":
            optimizer.load_state_dict(saved["optimizer"])
        for step in range(40 * b, 43):
            if step == 40 and not b:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                saved.update(untraced(lambda state=state: copy.deepcopy(state)))
            optimizer.zero_grad()
            model(batches[step - 40 * (b and forgotten == "position")]).square().mean().backward()
            optimizer.step()
        return model

    record_kept(program)
    said = report()
    assert "b begins with the weights that a has at step 40" in said
    assert expected in said if expected else said.startswith("No difference.")
    swapped = command("diff", "b.trace", "a.trace", check=False).stdout
    assert "a begins with the weights that b has at step 40" in swapped


def train(model, batches, lr=0.1, autocast=False):
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    for batch in batches:
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=autocast):
            output = model(batch)
        output.float().square().mean().backward()
        optimizer.step()
    return model


@pytest.mark.parametrize("bias", [True, False])
def test_a_checkpoint_that_was_loaded_before_tracing_began_is_found(bias):
    whole = nn.Sequential(nn.Linear(16, 16, bias), nn.Tanh(), nn.Linear(16, 4, bias))
    batches = torch.randn(8, 8, 16)
    resumed = train(copy.deepcopy(whole), batches[:5])
    record_kept(lambda b: train(resumed, batches[5:]) if b else train(whole, batches))
    said = report()
    assert "b begins with the weights that a has at step 5" in said
    assert said.startswith("No difference.")


def test_a_step_that_leaves_the_weights_as_they_were_is_no_checkpoint():
    model, batches = network(), torch.randn(3, 8, 16)
    record_kept(lambda b: train(model, batches, lr=0, autocast=b))
    said = report()
    assert said.startswith("No difference beyond") and "begins with the weights" not in said


def test_a_bias_of_zeros_is_not_taken_for_an_optimizer_state_of_the_other_run():
    models = [nn.Linear(16, 16)]
    models.append(copy.deepcopy(models[0]))
    nn.init.zeros_(models[1].bias)

    def program(b):
        optimizer = torch.optim.Adam(models[b].parameters())
        for _ in range(3):
            optimizer.zero_grad()
            models[b](X).square().mean().backward()
            optimizer.step()

    record(program)
    assert "begins with the weights" not in report()
    found = diff()["first_difference"]
    assert (found["parameter"], found["a"]["step"]) == ("Linear.bias", 0)


class Port(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.first, self.second = model[0], model[2]

    def forward(self, x):
        return self.second(self.first(x).relu())


def distances(*flags):
    return [(row["module"], row["distance"]) for row in diff("--by=module", *flags)["modules"]]


@pytest.mark.quick
def test_each_modules_distance_in_order_of_execution():
    def program(b):
        model = nn.Sequential(network(), nn.Linear(4, 32))
        if b:  # only b has this op, and it is the module's last
            model[0][1].register_forward_hook(lambda module, inputs, output: output * 1.5)
        return model(X)

    a, b = record_kept(program)
    rows = distances()
    paths = ["0.0", "0.1", "0.2", "0", "1"]
    assert [module for module, _ in rows] == [*(f"Sequential.{p}" for p in paths), "Sequential"]
    assert rows[0][1] == 0 and rows[1][1] == pytest.approx(1 / 3, rel=0.5)
    assert rows[-1][1] == pytest.approx(((a - b).norm() / b.norm()).item(), rel=0.5)
    assert "Sequential.0.1  <- the first that differs" in report("--by", "Module")


def test_modules_with_other_names_are_paired_by_their_ops():
    record_kept(lambda b: Port(network())(X) if b else network()(X))
    rows = diff("--by=module")["modules"]
    assert [(row["module_in_b"], row["distance"] > 0) for row in rows[:3]] == [
        ("Port.first", False),
        ("Port", True),
        ("Port.second", True),
    ]


def test_the_table_is_of_the_first_step_that_differs():
    @torch.no_grad()
    def program(b):
        model = network()
        return [model(X * (1 + (b and step >= 2))) for step in range(4)]

    record_kept(program)
    assert {row["step"] for row in diff("--by=module")["modules"]} == {2}
    assert first() is not None


def test_the_table_needs_hashes():
    record(lambda b: network()(X), hashes=False)
    done = command("diff", "a.trace", "b.trace", "--by=module", check=False)
    assert done.returncode == 2 and "needs hashes" in done.stderr
