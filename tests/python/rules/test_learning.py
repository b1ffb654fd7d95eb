"""Weights, rates, layers and steps with which a model cannot learn."""

import copy
import io

import pytest
import torch
from classifier import Custom, batch, cross_entropy, labels_of, mlp, score, train, train_in_parts
from harness import cases
from torch import nn
from torch.nn import functional


def initialised(model, initialise, *names):
    for name, parameter in model.named_parameters():
        if not names or name.startswith(names):
            initialise(parameter)
    return model


def scheduled(make):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scheduler = make(optimizer)
    train(model, steps=60, optimizer=optimizer, after=lambda step: scheduler.step())


def warming_up(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) * 1e-5)


def fine_tuned():
    model = mlp()
    model.load_state_dict(mlp().state_dict())
    train(model, steps=60, rate=1e-6)


@cases(
    {
        "high": (lambda: train(mlp(), steps=30, rate=2), "hint too high"),
        "so high that units die": (
            lambda: train(mlp(nn.ReLU(), nn.Linear(32, 32), nn.ReLU()), steps=120, rate=2),
            "hint too high",
        ),
        "so high that the loss jumps": (
            lambda: train_in_parts(mlp(), steps=24, rate=2),
            "hint too high",
        ),
        "low": (lambda: train(mlp(), steps=60, rate=1e-6), "hint too low"),
        "collapsed": (
            lambda: scheduled(lambda one: torch.optim.lr_scheduler.StepLR(one, 2)),
            "hint fell to almost nothing",
        ),
        "right": (lambda: train(mlp(), steps=30), None),
        "one matrix": (lambda: train(nn.Linear(6, 4), steps=30, rate=0.5), None),
        "a head of zeros": (
            lambda: train(initialised(mlp(), nn.init.zeros_, "2."), steps=30),
            None,
        ),
        "warm-up": (lambda: scheduled(warming_up), None),
        "cosine": (
            lambda: scheduled(lambda one: torch.optim.lr_scheduler.CosineAnnealingLR(one, 60)),
            None,
        ),
        "fine-tuning": (fine_tuned, None),
    }
)
def test_a_rate_that_is_far_off(expect, program, verdict):
    expect(program, "learning_rate", verdict)


def test_a_jump_after_a_large_step_is_reported_if_nothing_explains_it(expect):
    expect(lambda: train_in_parts(mlp(), rate=2), "spike", "hint in step 1")


def biased(activation, bias):
    return initialised(mlp(activation), lambda one: nn.init.constant_(one, bias), "0.bias")


def hinge(model, x):
    return cross_entropy(model, x) + (model(x).square() - 1e4).relu().mean()


def comes_back():
    model = biased(nn.ReLU(), -10)
    train(model, steps=16, after=lambda step: step == 12 and nn.init.zeros_(model[0].bias))


@pytest.mark.quick
@cases(
    {
        "relu": (lambda: train(biased(nn.ReLU(), -10)), "hint gives only zeros"),
        "in place": (lambda: train(biased(nn.ReLU(inplace=True), -10)), "hint Sequential.0.weight"),
        "tanh": (lambda: train(biased(nn.Tanh(), 6)), "hint is saturated"),
        "sigmoid": (lambda: train(biased(nn.Sigmoid(), -9)), "hint is saturated"),
        "alive": (lambda: train(mlp(nn.Tanh())), None),
        "satisfied hinge": (lambda: train(mlp(), hinge), None),
        "comes back": (comes_back, None),
    }
)
def test_a_dead_layer(expect, program, verdict):
    expect(program, "dead_layer", verdict)


def constant(parameter):
    nn.init.constant_(parameter, 0.1)


def residual():
    def run(self, x):
        return self.head(x + self.branch(x))

    branch = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 6))
    return initialised(
        Custom(run, branch=branch, head=nn.Linear(6, 4)), nn.init.zeros_, "branch.2", "head"
    )


@cases(
    {
        "zeros": (lambda: train(initialised(mlp(), nn.init.zeros_)), "hint stay copies"),
        "constant": (
            lambda: train(initialised(mlp(nn.Tanh()), constant)),
            "hint Sequential.0.weight",
        ),
        "first layer": (lambda: train(initialised(mlp(nn.Tanh()), nn.init.zeros_, "0.")), None),
        "dropout": (lambda: train(initialised(mlp(nn.Tanh(), nn.Dropout()), constant)), None),
        "residual branch": (lambda: train(residual()), None),
        "one layer": (lambda: train(initialised(nn.Linear(6, 4), nn.init.zeros_)), None),
    }
)
def test_units_that_stay_equal(expect, program, verdict):
    expect(program, "equal_units", verdict)


def scaled(model, factor):
    return train(model, lambda model, x: functional.cross_entropy(model(x * factor), labels_of(x)))


def validated_on(make):
    def program():
        model = mlp()
        train(model, after=lambda step: step == 11 and score(model, make()))

    return program


def wide():
    return nn.Sequential(nn.Linear(6, 256), nn.ReLU(), nn.Linear(256, 4))


@cases(
    {
        "large data": (lambda: scaled(mlp(), 255), "hint not normalised"),
        "so large that it saturates": (lambda: scaled(mlp(nn.Tanh()), 1e4), "hint not normalised"),
        "tiny data": (lambda: scaled(mlp(), 1e-3), "hint not normalised"),
        "large weights": (
            lambda: train(initialised(wide(), nn.init.normal_)),
            "hint 2.weight starts",
        ),
        "another spread": (lambda: score(train(mlp()), batch() / 4), "hint another scale"),
        "another mean": (lambda: score(train(mlp()), batch() + 2), "hint another scale"),
        "between steps": (validated_on(lambda: batch() * 255), "hint another scale"),
        "a norm follows": (lambda: scaled(mlp(nn.LayerNorm(32), nn.ReLU()), 255), None),
        "a mild shift": (lambda: score(train(mlp()), batch() * 0.8 + 0.2), None),
        "an example input": (lambda: score(scaled(mlp(), 4), torch.rand(32, 6)), None),
        "one sample": (lambda: score(train(mlp()), batch(1) / 4), None),
    }
)
def test_values_of_the_wrong_scale(expect, program, verdict):
    expect(program, "value_scale", verdict)


def convolutions():
    return nn.Unflatten(1, (2, 3)), nn.Conv1d(2, 8, 1), nn.BatchNorm1d(8), nn.Conv1d(8, 8, 1)


def on_products(*layers):
    def loss(model, x):
        return functional.cross_entropy(model(x), (x[:, 0] * x[:, 1] > 0).long())

    def program():
        model = nn.Sequential(*copy.deepcopy(layers))
        for layer in model:
            getattr(layer, "reset_parameters", tuple)()
        train(model, loss, steps=90)

    return program


@cases(
    {
        "none": (on_products(nn.Linear(6, 16), nn.Linear(16, 2)), "hint 2 linear layers"),
        "dropout": (on_products(nn.Linear(6, 16), nn.Dropout(), nn.Linear(16, 2)), "hint 2 linear"),
        "convolutions": (
            on_products(*convolutions(), nn.Flatten(), nn.Linear(24, 2)),
            "hint 3 linear",
        ),
        "relu": (on_products(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 2)), None),
        "low rank": (on_products(nn.Linear(6, 1), nn.Linear(1, 2)), None),
        "a linear task": (lambda: train(mlp(nn.Identity()), steps=60, rate=0.03), None),
    }
)
def test_layers_with_no_activation(expect, program, verdict):
    expect(program, "no_activation", verdict)


def discarding(waste, train=train):
    def run(self, x):
        hidden = self.body(x).relu()
        waste(self, hidden)
        return self.head(hidden)

    layers = {"body": nn.Linear(6, 8), "same": nn.Linear(8, 8), "head": nn.Linear(8, 4)}
    return lambda: train(Custom(run, other=nn.Linear(8, 2), **layers))


def with_chances(model, x):
    scores = model(x)
    scores.softmax(1)
    return functional.cross_entropy(scores, labels_of(x))


@cases(
    {
        "mask": (discarding(lambda self, h: h.masked_fill(h > 1, 0)), "hint aten::masked_fill"),
        "layer": (discarding(lambda self, h: self.same(h).tanh()), "hint Custom.same.weight and 1"),
        "where": (discarding(lambda self, h: h.where(h > 1, 0)), "hint aten::where"),
        "in parts": (discarding(lambda self, h: h.tanh(), train_in_parts), "hint aten::tanh"),
        "head": (discarding(lambda self, h: self.other(h)), None),
        "pooler": (discarding(lambda self, h: self.same(h[0]).tanh()), None),
        "logged": (discarding(lambda self, h: h.abs().mean().item()), None),
        "spare output": (lambda: train(mlp(), with_chances), None),
    }
)
def test_a_result_that_is_thrown_away(expect, program, verdict):
    expect(program, "unused_result", verdict)


def looping(*order, optimizer=torch.optim.SGD, loss=cross_entropy):
    def program():
        model = mlp()
        stepper = optimizer(model.parameters(), 0.05)
        actions = {
            "clear": stepper.zero_grad,
            "forward": lambda: loss(model, batch()),
            "backward": lambda: loss(model, batch()).backward(),
            "clip": lambda: nn.utils.clip_grad_norm_(model.parameters(), 1),
            "clamp": lambda: nn.utils.clip_grad_value_(model.parameters(), 1),
            "step": stepper.step,
        }
        for name in order * 14:
            actions[name]()

    return program


class RandomSearch(torch.optim.Optimizer):
    def __init__(self, parameters, rate):
        super().__init__(parameters, {"lr": rate})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.add_(torch.randn_like(parameter), alpha=0.01)


def masked_out(model, x):
    return (model(x) * torch.zeros(32, 1)).square().mean()


@cases(
    {
        "no backward": (looping("forward", "step"), "hint backward() is never called"),
        "zeros": (
            looping("clear", "backward", "step", loss=masked_out, optimizer=torch.optim.AdamW),
            "hint every gradient is zero",
        ),
        "skipped steps": (looping("backward", "step", "clear", "forward", "step"), None),
        "zeroth order": (looping("forward", "step", optimizer=RandomSearch), None),
    }
)
def test_a_step_with_no_gradient(expect, program, verdict):
    expect(program, "empty_step", verdict)


@cases(
    {
        "before": (looping("clear", "clip", "backward", "step"), "hint before backward()"),
        "after": (looping("clear", "backward", "step", "clip"), "hint 10 steps"),
        "values": (looping("backward", "step", "clamp", "clear"), "hint 10 steps"),
        "between": (looping("clear", "backward", "clip", "step"), None),
        "both": (looping("clear", "clip", "backward", "clip", "step"), None),
        "accumulating": (looping("clear", "backward", "clip", "backward", "step"), None),
    }
)
def test_clipping_at_the_wrong_time(expect, program, verdict):
    expect(program, "early_clipping", verdict)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file)


def restored(choose, use=score, save=through_a_file):
    def program():
        state = save(train(mlp()).state_dict())
        model = mlp()
        model.load_state_dict(choose(state), strict=False)
        use(model)

    return program


def prefixed(state):
    return {f"module.{name}": value for name, value in state.items()}


def body_of(state):
    return {name: value for name, value in state.items() if name.startswith("0.")}


def against_its_start():
    model = mlp()
    start = copy.deepcopy(model)
    score(train(model)), score(start)


def distilled_from_a_random_target():
    target = mlp().requires_grad_(False)
    train(mlp(), lambda model, x: functional.mse_loss(model(x), target(x)))


@cases(
    {
        "a part": (restored(body_of), "hint Sequential.2.weight is still"),
        "other keys": (restored(prefixed), "hint none of whose tensors"),
        "other keys, trained": (restored(prefixed, train), "hint none of whose tensors"),
        "other keys, in memory": (restored(prefixed, save=dict), "hint another copy"),
        "whole": (restored(dict), None),
        "a new head": (restored(body_of, lambda model: score(model) and train(model)), None),
        "a baseline first": (lambda: (score(mlp()), train(mlp())), None),
        "a copy of the start": (against_its_start, None),
        "a random target": (distilled_from_a_random_target, None),
        "data": (lambda: score(mlp(), through_a_file(batch())), None),
    }
)
def test_weights_that_were_not_restored(expect, program, verdict):
    expect(program, "random_weights", verdict)
