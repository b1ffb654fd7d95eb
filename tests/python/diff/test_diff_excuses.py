"""Only an agreeing successor excuses a difference."""

import contextlib
import io

import pytest
import torch
from diffing import X, diff, first, record, record_kept, report, untraced
from torch import nn
from torch.nn import functional

LOOSE = ("--rtol", "0.05")
DATA = torch.randn(128, 64, generator=torch.Generator().manual_seed(1))


def classifier(b):
    """Run b has forgotten a transpose. The logits are small, so the loss hardly moves."""
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 256))
    if b:
        model[0].weight.data = model[0].weight.data.T.clone()
    return model


def cross_entropy(logits, **options):
    return functional.cross_entropy(logits, torch.zeros(len(logits), dtype=int), **options)


ENDINGS = {
    "loss": lambda y: cross_entropy(y).item(),
    "losses": lambda y: cross_entropy(y / 4, reduction="none").tolist(),
    "scaled loss": lambda y: (cross_entropy(y) * 2).exp().log().item(),
    "log-probabilities": lambda y: (y / 4).log_softmax(-1).tolist(),
    "best, clamped": lambda y: (y / 4).log_softmax(-1).topk(2)[0].clamp(max=-9).tolist(),
    "norms": lambda y: (y + 1).norm(dim=0).mul(2).tolist(),
    "test": lambda y: y.isfinite().all().item(),
    "weighted test": lambda y: ((y > -9) * torch.arange(256.0)).tolist(),
    "pooled": lambda y: (y.abs().add(1).view(-1, 2, 128).mean(2).exp() - 1).tolist(),
    "saved": lambda y: torch.save(y, io.BytesIO()),
    "tensor like it": lambda y: (torch.zeros_like(y) + y.new_ones(256).cumsum(0)).tolist(),
    "view like it": lambda y: torch.arange(256.0).expand_as(y).sqrt().tolist(),
    "empty part": lambda y: torch.cat([y[:, :0], DATA[: len(y)]], 1).tolist(),
    "reused buffer": lambda y: (y.isnan().any(), y.zero_()),
    "masked": lambda y: y.masked_fill(DATA[: len(y), :1] > -1, -1e9).tolist(),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_results_that_agree_are_no_proof(ending):
    record(torch.no_grad()(lambda b: ENDINGS[ending](untraced(lambda: classifier(b))(DATA))))
    found = diff(*LOOSE)
    assert found["first_difference"]["parameter"] == "Sequential.0.weight"
    assert found["final_results_differ"] == (ending == "saved")
    assert ("the final results agree" in report(*LOOSE)) == (ending != "saved")


@pytest.mark.parametrize("is_joined", [False, True])
@pytest.mark.parametrize("is_wrong", [False, True])
@pytest.mark.parametrize("ending", ENDINGS)
def test_nor_are_they_in_runs_of_different_shapes(ending, is_wrong, is_joined):
    def program(b):
        model = untraced(lambda: classifier(b and is_wrong))
        if b and is_joined:
            return ENDINGS[ending](torch.cat([model(x) for x in DATA.split(32)]))
        return [ENDINGS[ending](model(x)) for x in DATA.split(32 if b else 128)]

    record(torch.no_grad()(program), rows=True)
    found = diff(*LOOSE)["first_difference"]
    assert (found and found["b"]["module"]) == ("Sequential.0" if is_wrong else None)


@pytest.mark.quick
@pytest.mark.parametrize("flags", [(), LOOSE])
@pytest.mark.parametrize(
    ("scaled", "expected"),
    [
        (lambda y, b: (y / (1 + b)).softmax(1), ("argument", "div.Tensor", "div.Tensor")),
        (lambda y, b: y * 2 if b else y, ("other_op", "argmax", "mul.Tensor")),
    ],
)
def test_an_argmax_is_no_proof_whatever_is_computed_from_it(scaled, expected, flags):
    record(lambda b: X[scaled(X @ X, b).argmax(1)].tanh().tolist())
    assert first(*flags) == expected


@pytest.mark.parametrize("set_to_none", [False, True])
def test_a_small_update_is_no_proof(set_to_none):
    def program(b):
        model = untraced(lambda: nn.Linear(16, 4))
        optimizer = torch.optim.SGD(model.parameters(), 1e-6)
        for _ in range(2):
            functional.leaky_relu(model(X), 0.5 * b).mean().backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none)
        return model

    record_kept(program)
    assert first("--rtol", "1e-3") == ("argument", "leaky_relu", "leaky_relu")


def test_a_difference_that_is_diluted_and_comes_back_is_named_at_its_start():
    def program(b):
        branch = (X @ X).tanh()
        return functional.layer_norm(30 + X + (branch * 1.5 if b else branch), [16])

    record_kept(program)
    assert first(*LOOSE) == ("other_op", "add.Tensor", "mul.Tensor")


@pytest.mark.parametrize("flags", [(), ("--rtol", "1e-4")])
@pytest.mark.parametrize(
    "healed",
    [
        lambda b: (X + b * X.triu(1)).masked_fill(X.triu(1) != 0, -1e9).softmax(-1),
        lambda b: X[torch.arange(16).add(b * 5).mul(0).add(3)] * X,
        lambda b: X * (torch.arange(1, 17).add(b) > 0),
        lambda b: X * (X.norm() * (1 + b)).clamp(max=1),
    ],
    ids=["mask", "indices", "truth values", "scalar"],
)
def test_an_agreeing_successor_excuses(healed, flags):
    record(lambda b: healed(b).sum().item())
    found = diff(*flags)
    assert (found["first_difference"], found["incomplete"], found["healed"]) == (None, None, 1)


def test_a_slice_may_miss_a_difference_in_the_last_bits():
    def program(b):
        x = untraced(lambda: X.where((X.max() > X) | (not b), X.nextafter(2 * X)))
        return (x * 2)[X.max(1)[0].argmin()].exp().sum().item()

    record(program)
    assert first() == ("input", "mul.Tensor", "mul.Tensor")


@pytest.mark.parametrize(("elsewhere", "is_excused"), [(0, True), (0.8e-4, False)])
def test_a_slice_must_be_much_closer_than_the_whole(elsewhere, is_excused):
    def program(b):
        x = untraced(lambda: X * (1 + b * torch.tensor([elsewhere] * 4 + [2.4e-4] * 12)))
        return (x * 2)[:, :4].neg().sum().item()

    record(program)
    assert (first("--rtol", "1e-4") is None) == is_excused


@pytest.mark.parametrize("rows", [False, True])
@pytest.mark.parametrize("is_norm", [False, True])
def test_rounding_that_a_norm_sums_to_one_number(is_norm, rows):
    def program(b):
        x = untraced(lambda: X.flatten().sign() * (1 + b * 0.035 * X.T.flatten().sign())).neg()
        x = torch.cat([part.neg() for part in x.view(2, 128).split(1 if b and rows else 2)])
        scale = x.square().mean().add(1e-6).rsqrt()
        return (x * scale if is_norm else scale).tolist()

    record(program, rows=rows)
    assert first(*LOOSE) == (
        None if is_norm else ("amplified", "pow.Tensor_Scalar", "pow.Tensor_Scalar")
    )


def test_a_healed_difference_that_autograd_has_kept_does_not_take_the_blame():
    def program(b):
        weight = untraced(lambda: X.clone().requires_grad_())
        hidden = (weight + b * X.triu(1)).sin().tril()
        functional.leaky_relu(hidden @ X, 0.5 * b).sum().backward()
        return weight

    record_kept(program)
    assert first() == ("argument", "leaky_relu", "leaky_relu")


@pytest.mark.parametrize(
    "ending", [lambda y: (y / 9).log_softmax(1)[:, 0].neg(), lambda y: y.abs().mean(1)]
)
def test_weights_that_differ_by_little_more_than_the_tolerance_are_no_rounding(ending):
    def program(b):
        layer = untraced(lambda: nn.Linear(16, 256, bias=False))
        untraced(lambda: layer.weight.mul_(1 + b * 0.08 * torch.randn(256, 16)))
        return ending(layer(X)).mean().item()

    record(torch.no_grad()(program))
    assert first(*LOOSE) == ("weights", "mm", "mm")


def test_a_test_of_tokens_is_no_proof():
    def program(b):
        tokens = untraced(lambda: X[:, b:]).argmax(1)
        torch.save(tokens, io.BytesIO())
        return ((tokens == 99).logical_not().long() * 2).max().item()

    record(program)
    assert first()[1] == "argmax"


def test_overwriting_is_no_proof_once_ops_without_counterparts_have_used_the_values():
    def program(b):
        y = functional.leaky_relu(X, 0.5 * b)
        torch.save(y.flip(0).sort(0)[0] if b else y.T.clamp(-9, 9).repeat(2, 1), io.BytesIO())
        return y.zero_().exp()

    record(program)
    assert first() == ("argument", "leaky_relu", "leaky_relu")


@pytest.mark.parametrize("is_used_first", [False, True])
def test_a_write_before_a_tensor_is_freed(is_used_first):
    def program(b):
        y = X.exp()
        total = y.sum() if is_used_first else None
        if b:
            y.clamp_(max=1)
        return total, None if b else y

    record_kept(program)
    assert first() == (None if is_used_first else ("overwritten", "exp", "clamp_"))


@pytest.mark.parametrize("goes_on", [False, True])
def test_a_run_that_ends_with_an_error(goes_on):
    def program(b):
        y = X * 2
        with contextlib.suppress(RuntimeError):
            b and y @ X[:3]
        return y.sin() if goes_on else y

    record_kept(program)
    assert first() == (None if goes_on else ("raised", "mul.Tensor", "mm"))


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((32, 8), ("other_shape", "view", "view")), ((1, 8, 32), None)],
)
def test_final_results_of_different_shapes(shape, expected):
    record_kept(lambda b: X.exp().view(shape if b else (8, 32)))
    assert first() == expected


def test_results_without_counterparts_are_compared_although_others_follow():
    def program(b):
        y = (X @ X).tanh()
        return (y.flip(0).cumsum(0) if b else y.T.roll(1).sort(0)[0].T.relu()), y.sum(0).exp()

    record_kept(program)
    assert not report().startswith("No difference")


@pytest.mark.parametrize("is_kept", [False, True])
def test_a_cache_that_is_reordered_after_its_last_use(is_kept):
    def program(b):
        cache = X + b * X.triu(1)
        result = cache.tril()
        cache = cache.index_select(0, torch.arange(16).flip(0))
        return result.exp(), is_kept and cache

    record_kept(program)
    assert (first() is not None) == is_kept


def test_what_follows_from_a_broken_tie_is_no_rounding():
    def program(b):
        scores = untraced(lambda: torch.tensor([[1, 1 + 1e-6 * (2 * b - 1)], [1, 0]]))
        return torch.cat([X[scores.argmax(1)], X[:2] + 10]).amax(0)

    record_kept(program)
    assert first("--rtol", "1e-4") == ("amplified", "argmax", "argmax")
