"""A NaN or Inf is certain unless the program shows that it expects the value."""

import copy
import io
import math

import pytest
import torch
import torch_simple_trace as st
from harness import assert_verdict, cases, findings
from torch import nn
from torch.nn import functional


def partly_nan():
    return torch.tensor([-1.0, 4, 9]).sqrt()


def train(respond, root=lambda x: x.sqrt(), kind=torch.optim.Adam):
    """The loss of step 2 is NaN. `respond` runs the backward pass, and says whether to step."""
    model = nn.Linear(4, 1)
    optimizer = kind(model.parameters(), 1e-3)
    for step in range(5):
        optimizer.zero_grad()
        loss = root(model(torch.ones(4)) + (-9 if step == 2 else 9)).sum()
        if respond(loss, model):
            optimizer.step()


def skips_by_norm(loss, model):
    loss.backward()
    return nn.utils.clip_grad_norm_(model.parameters(), 1).isfinite()


def skips_by_number(loss, model):
    value = loss.item()
    if not math.isfinite(value):
        return False
    loss.backward()
    return True


def is_usable(number):
    return abs(number) < math.inf


def skips_unseen(loss, model):
    return is_usable(loss.item()) and (loss.backward() or True)


def skips_by_gradient_unseen(loss, model):
    loss.backward()
    return is_usable(model.weight.grad.sum().item())


def logs_then_skips(loss, model):
    print(loss.item())
    return not loss.isnan() and (loss.backward() or True)


def warns_before(loss, model):
    print("bad" if loss.isnan() else "good")
    loss.backward()
    return True


def warns_after(loss, model):
    loss.backward()
    print("bad" if loss.isnan() else "good")
    return True


def sample(is_rejected):
    for size in 200.0, 0.1:
        position = torch.ones(2)
        for _ in range(3):
            energy = position.requires_grad_().exp().sum()
            position = position.detach() + size * torch.autograd.grad(energy, position)[0]
        is_rejected(energy.detach())


def descend(restarts):
    position = torch.ones(2, requires_grad=True)
    for size in 200.0, 0.1:
        for _ in range(3):
            position.grad = None
            (energy := position.exp().sum()).backward()
            position.data += size * position.grad
        if not energy.isfinite() and restarts:
            position.data.fill_(1)


def log_rewards(use):
    rewards = torch.zeros(2, 2)
    rewards[:, 1] = torch.tensor([math.nan, 1])
    use(rewards)
    rewards[:, 1].tolist()


def read_and(use, make=partly_nan):
    values = make()
    values.tolist()
    use(values)


def log_of_zero():
    return torch.arange(3.0).log()


def set_log_probabilities(use):
    with torch.no_grad():
        use(nn.Parameter(torch.zeros(3)).copy_(log_of_zero()))


def through_numpy():
    levels = torch.tensor([0.0, 1, 2]).log()
    times = torch.tensor([float(level.numpy()) for level in levels - levels])
    return times[1:] * 2


def train_at_a_limit():
    model = nn.Linear(2, 3)
    model.bias.data.copy_(log_of_zero())
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.ones(2)).sigmoid().sum().backward()
        optimizer.step()


class Scoring(nn.Linear):
    def forward(self, x):
        return super().forward(x)[x < 0].mean()


class SignalToNoise(nn.Module):
    def forward(self, signal, noisy):
        return signal.norm() / (noisy - signal).norm()


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


def search_a_line():
    weight = nn.Parameter(torch.full([1], -40.0))
    optimizer = torch.optim.SGD([weight])

    def closure():
        for trial in -40, 200, -39:
            weight.grad = None
            weight.data.fill_(trial)
            (loss := weight.exp().sum()).backward()
            loss.item()

    optimizer.step(closure)


def backtrack(read=torch.Tensor.item, shrinks=0.5):
    def energy(position):
        return (position.square() - position.log()).sum()

    position = torch.full([2], 3.0, requires_grad=True)
    [gradient] = torch.autograd.grad(energy(position), position)
    with torch.no_grad():
        for halvings in range(6):
            if read(energy(position - 4 * shrinks**halvings * gradient)) < 15:
                break


def search_in_an_optimizer():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), Root())
    optimizer = torch.optim.SGD(model.parameters())

    def closure():
        model[0].weight.data.fill_(1)
        model(torch.ones(1)).backward()
        with torch.no_grad():
            for trial in -1, 2:
                model[0].weight.fill_(trial)
                model(torch.ones(1)).item()

    optimizer.step(closure)


def minimise_outside_torch(*points):
    for point in points:
        position = torch.full([2], point, requires_grad=True)
        (loss := position.log().sum()).backward()
        loss.item(), position.grad.numpy()


def scale_from(scale, steps):
    model = nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    for _ in range(steps):
        optimizer.zero_grad()
        scaler.scale(model(torch.randn(8, 4)).half().float().square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()


EXPECTED = {
    "skipped by its norm": (lambda: train(skips_by_norm), "hint tests for such values"),
    "skipped by a number": (lambda: train(skips_by_number), "hint tests for such values"),
    "logged, then skipped": (lambda: train(logs_then_skips), "hint tests for such values"),
    "skipped unseen": (lambda: train(skips_unseen), "hint tests for such values"),
    "gradient skipped unseen": (
        lambda: train(skips_by_gradient_unseen, lambda x: (x * (x > 0)).sqrt()),
        "hint tests for such values",
    ),
    "accuracy in a model": (lambda: Scoring(2, 2)(torch.ones(2)).item(), "hint a metric"),
    "perfect score": (
        lambda: SignalToNoise()(torch.ones(2), torch.ones(2)).item(),
        "hint a metric",
    ),
    "rejected by a test": (lambda: sample(torch.isfinite), None),
    "rejected by itself": (lambda: sample(lambda energy: energy != energy), None),
    "rejected by a bound": (lambda: sample(lambda energy: energy > 1000), None),
    "restarted": (lambda: descend(restarts=True), "hint tests for such values"),
    "own data": (lambda: log_rewards(len), "hint has only been copied"),
    "own data, left out": (lambda: log_rewards(torch.nansum), None),
    "mean of no data": (lambda: torch.tensor([math.nan] * 2).nanmean().item(), None),
    "sliced off": (lambda: read_and(lambda values: values[1:].sum()), "hint finite results"),
    "masked": (lambda: read_and(lambda values: values[values > 0]), "hint finite results"),
    "limit": (lambda: read_and(torch.exp, log_of_zero), "hint finite results"),
    "log-probabilities": (lambda: set_log_probabilities(torch.exp), None),
    "unused log-probabilities": (lambda: set_log_probabilities(len), "hint exact limit"),
    "sliced off after numpy": (through_numpy, "hint finite results"),
    "trained at a limit": (train_at_a_limit, None),
    "line search": (search_a_line, None),
    "line search without a graph": (search_in_an_optimizer, None),
    "line search by hand": (backtrack, None),
    "line search by hand, in tensors": (lambda: backtrack(read=torch.clone), None),
    "line search outside torch": (lambda: minimise_outside_torch(2.0, -1.0, 1.0), "hint outside"),
    "high scale": (lambda: scale_from(2.0**38, 30), None),
    "scale still high": (lambda: scale_from(2.0**60, 20), "hint skip 20 steps"),
}


@pytest.mark.quick
@cases(EXPECTED)
def test_a_value_that_the_program_expects_is_at_most_a_hint(checked, program, verdict):
    assert_verdict(checked(program), "nan", verdict)


@pytest.mark.parametrize("name", sorted(EXPECTED.keys() - {"sliced off", "masked", "restarted"}))
def test_and_does_not_stop_it(name):
    with st.simple_trace(check="raise", output="run.trace"):
        EXPECTED[name][0]()
    assert not any(one["certain"] for one in findings("run.trace"))


def masked_target():
    scores = nn.Linear(1, 2)(torch.ones(1)).masked_fill(torch.tensor([True, False]), -math.inf)
    scores.softmax(0).tolist()
    functional.cross_entropy(scores, torch.tensor(0)).backward()


def beside_missing_data():
    targets = torch.tensor([math.nan, 1])
    partly_nan().sum().item()
    targets.isnan()


def overflow_state(weight):
    optimizer = torch.optim.Adam([weight])
    for factor in 1, 1e25, 1:
        optimizer.zero_grad()
        (weight * factor).sum().backward()
        optimizer.step()


@pytest.mark.quick
@cases(
    {
        "warned before": (lambda: train(warns_before), "certain reaches the loss"),
        "warned after": (lambda: train(warns_after), "certain reaches the loss"),
        "log, warned after": (
            lambda: train(warns_after, lambda x: x.relu().log(), torch.optim.SGD),
            "certain log of 0",
        ),
        "never rejected": (lambda: sample(id), "certain autograd.grad()"),
        "logged, then trained on": (
            lambda: train(lambda loss, model: [loss.item(), loss.backward()]),
            "certain aten::sqrt",
        ),
        "chosen after a test": (
            lambda: ((values := partly_nan()).isnan(), values.argmax()),
            "certain decides an order",
        ),
        "tested only for Inf": (
            lambda: ((values := partly_nan()).isinf(), values.sum().item()),
            "certain is read",
        ),
        "never taken back": (lambda: backtrack(shrinks=1.1), "certain is read"),
        "never left": (lambda: minimise_outside_torch(2.0, -1.0, -2.0), "certain the loss"),
        "never restarted": (lambda: descend(restarts=False), "certain aten::exp"),
        "masked target": (masked_target, "certain put in by aten::masked_fill"),
        "computed from data": (lambda: torch.tensor([math.nan, 1]).exp().tolist(), "certain data"),
        "mask forgotten": (
            lambda: ((values := partly_nan())[1:].sum(), values.sum().item()),
            "certain is read",
        ),
        "another was tested": (beside_missing_data, "certain aten::sqrt"),
        "overflow is no limit": (
            lambda: read_and(torch.sigmoid, lambda: torch.tensor([1.0, 200]).exp()),
            "certain overflow",
        ),
        "weights divided by 0": (
            lambda: torch.no_grad()(nn.Linear(2, 2).weight.div_)(0),
            "certain reaches a parameter",
        ),
        "state": (lambda: overflow_state(nn.Parameter(torch.ones(2))), "certain optimizer's state"),
    }
)
def test_what_stays_certain(checked, program, verdict):
    assert_verdict(checked(program), "nan", verdict)


def test_a_test_that_ends_in_an_error_excuses_nothing(capfd):
    with pytest.raises(ValueError), st.simple_trace(check=True, output="run.trace"):
        torch.distributions.Normal(partly_nan(), 1, validate_args=True)
    assert [one["certain"] for one in findings("run.trace") if one["rule"] == "nan"] == [True]
    assert "simple-trace: NaN was made by aten::sqrt" in capfd.readouterr().err


def test_raise_stops_a_program_that_only_warns_before_its_weights_change():
    models = []
    with st.simple_trace(check="raise"), pytest.raises(st.NonFiniteError, match="the loss"):
        train(lambda loss, model: warns_after(loss, models.append(model)))
    assert all(weight.isfinite().all() for weight in models[0].parameters())


def test_a_printed_overflow_hides_no_later_one(checked):
    def program():
        torch.tensor(100.0).exp().item()
        torch.tensor(100.0).cosh().item()
        nn.Parameter(torch.ones(2)).data.mul_(1e30).square_()

    assert [one["cause"] for one in checked(program)][:2] == ["float32 overflow"] * 2


def holding(value, *shape):
    """Uninitialised memory whose old contents are known."""
    tried = []
    for _ in range(1000):
        old = [torch.full(shape, value) for _ in range(16)]
        del old
        tried.append(memory := torch.empty(shape))
        with st.no_trace():
            if torch.isclose(memory, torch.tensor(value), equal_nan=True).sum() > 8:
                return memory
    raise AssertionError("the allocator did not hand the memory out again")


def read_into_new_memory():
    batch = holding(math.nan, 300)
    io.BytesIO(bytes(1200)).readinto(batch.numpy())
    batch.sum().item()


def cast_before_loading():
    model = nn.Linear(16, 16)
    model.weight = nn.Parameter(holding(1e30, 16, 16))
    copy.deepcopy(model).half().load_state_dict(nn.Linear(16, 16).state_dict())


def deep_model():
    return nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16), nn.LayerNorm(16))


@cases(
    {
        "filled through numpy": (read_into_new_memory, None),
        "cast": (cast_before_loading, None),
        "NaN, not used": (lambda: deep_model()(holding(math.nan, 16, 16)), None),
        "huge, not used": (lambda: deep_model()(holding(1e30, 16, 16)), None),
        "huge, used": (
            lambda: (holding(1e30, 300) / 2).square().sum().item(),
            "certain uninitialised",
        ),
        "partly filled": (
            lambda: ((out := holding(math.nan, 300))[:9].zero_(), out.numpy()),
            "hint uninitialised",
        ),
    }
)
def test_uninitialised_memory_matters_only_if_it_is_used(checked, program, verdict):
    assert_verdict(checked(program), "nan", verdict)


@cases(
    {
        "threshold": (lambda: (partly_nan() > 2).tolist(), "hint decides a comparison"),
        "bucket": (lambda: torch.bucketize(partly_nan(), torch.ones(1)), "hint decides"),
        "cast": (lambda: partly_nan().to(torch.uint8), "hint is cast to uint8"),
        "a part of nothing else": (lambda: (partly_nan() * math.nan)[1:] < 0, "hint decides"),
        "a finite part": (lambda: partly_nan()[1:].long(), None),
        "Inf": (lambda: (log_of_zero() < 0, log_of_zero().long()), None),
        "to drop it": (lambda: torch.where((x := partly_nan()) > 0, x, 0).sum().item(), None),
    }
)
def test_a_nan_that_becomes_an_integer_or_a_boolean_is_a_hint(checked, program, verdict):
    found = [one for one in checked(program) if "no later op" not in one["report"]]
    assert_verdict(found, "nan", verdict)


def links():
    dense = torch.tensor([[0.0, 1], [0, 0]])
    return dense / dense.sum(1, keepdim=True)


def uncoalesced(values):
    return torch.sparse_coo_tensor([[0, 0, 1], [0, 0, 1]], values, (2, 2), check_invariants=True)


def through(sparse):
    torch.sparse.mm(sparse, nn.Parameter(torch.ones(2, 2))).sum().backward()


def sparse_gradient(kind):
    table = nn.Embedding(4, 2, sparse=True)
    (table(torch.tensor([1, 1])) * 0).sqrt().sum().backward()
    kind(table.parameters()).step()


def from_before_the_trace():
    with st.no_trace():
        sparse = uncoalesced(partly_nan())
    through(sparse)


@cases(
    {
        "coo": (lambda: through(links().to_sparse()), "certain made by aten::div"),
        "csr": (lambda: through(links().to_sparse_csr()), "certain made by aten::div"),
        "transposed": (lambda: through(links().to_sparse().t() * 2), "certain made by aten::div"),
        "uncoalesced": (lambda: through(uncoalesced(partly_nan())), "certain made by aten::sqrt"),
        "values": (lambda: links().to_sparse().values().sum().item(), "hint made by aten::div"),
        "dense again": (
            lambda: links().to_sparse().to_dense().argmax(),
            "certain made by aten::div",
        ),
        "made there": (lambda: through((-torch.eye(2)).to_sparse().sqrt()), "certain aten::sqrt"),
        "gradient": (lambda: sparse_gradient(torch.optim.SGD), "certain SqrtBackward"),
        "its values": (lambda: sparse_gradient(torch.optim.SparseAdam), "certain SqrtBackward"),
        "overflow": (
            lambda: through(torch.full([2, 2], 3e38).to_sparse()),
            "certain float32 overflow",
        ),
        "unknown": (from_before_the_trace, "certain of unknown origin"),
    }
)
def test_a_nan_is_followed_through_sparse_tensors(checked, program, verdict):
    assert_verdict(checked(program), "nan", verdict)
