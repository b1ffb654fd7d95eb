"""Dropout and batch norms that are in the wrong mode, or have the wrong statistics."""

import copy
import itertools

import pytest
import torch
from classifier import Custom, batch, labels_of, mlp, score, train
from harness import cases, line_of
from torch import nn
from torch.nn import functional
from torch.optim import swa_utils
from torch.utils.checkpoint import checkpoint


def with_dropout():
    return mlp(nn.ReLU(), nn.Dropout(0.3))


def with_norm(**options):
    return mlp(nn.BatchNorm1d(32, **options), nn.ReLU())


def through(drop):
    layers = {"body": nn.Linear(6, 32), "head": nn.Linear(32, 4)}
    return Custom(lambda self, x: self.head(drop(self, self.body(x).relu())), **layers)


def recurrent():
    layers = {"rnn": nn.GRU(6, 4, 2, dropout=0.2)}
    return Custom(lambda self, x: self.rnn(x[None])[0][0], **layers)


@torch.no_grad()
def sampled(model, passes, summary):
    x = batch()
    summary(torch.stack([model(x) for _ in range(passes)])).tolist()


def switched_back_on():
    model = train(with_dropout()).eval()
    model[2].train()
    score(model)


def with_a_teacher():
    teacher = with_dropout()
    teacher.load_state_dict(with_dropout().state_dict())

    def loss(student, x):
        with torch.no_grad():
            wanted = teacher(x)
        wanted.mean().item()
        return functional.mse_loss(student(x), wanted)

    train(mlp(), loss)


def in_checkpoints(model, x):
    scores = checkpoint(model, x.requires_grad_(), use_reentrant=True)
    scores.mean().item()
    return functional.cross_entropy(scores, labels_of(x))


def given_its_gradient():
    model = train(with_dropout())
    scores = model(batch())
    scores.mean().item()
    scores.backward(torch.randn(32, 4))


def averaged():
    model = with_norm()
    average = swa_utils.AveragedModel(model)
    train(model, after=lambda step: average.update_parameters(model))
    swa_utils.update_bn([batch() for _ in range(4)], average)
    score(average.eval())


def instance_norm():
    return mlp(nn.Unflatten(1, (4, 8)), nn.InstanceNorm1d(4), nn.ReLU(), nn.Flatten())


@cases(
    {
        "dropout": (lambda: score(train(with_dropout())), "hint because it is in training mode"),
        "batch norm": (lambda: score(train(with_norm())), "hint each batch's own statistics"),
        "recurrent": (lambda: score(train(recurrent())), "hint aten::gru"),
        "with gradients": (lambda: train(with_dropout())(batch()).tolist(), "hint in 1 pass "),
        "functional": (
            lambda: score(train(through(lambda self, x: functional.dropout(x))).eval()),
            "hint although it is in eval mode",
        ),
        "made in forward": (
            lambda: score(train(through(lambda self, x: nn.Dropout()(x))).eval()),
            "hint although it is in eval mode",
        ),
        "twice": (lambda: sampled(train(with_dropout()), 2, torch.diff), "hint 2 passes"),
        "eval": (lambda: score(train(with_dropout()).eval()), None),
        "no rate": (lambda: score(train(mlp(nn.ReLU(), nn.Dropout(0.0)))), None),
        "untrained": (lambda: score(with_dropout()), None),
        "many samples": (lambda: sampled(train(with_dropout()), 8, torch.mean), None),
        "their variance": (lambda: sampled(train(with_dropout()), 3, torch.std), None),
        "switched back on": (switched_back_on, None),
        "teacher": (with_a_teacher, None),
        "checkpoint": (lambda: train(with_dropout(), in_checkpoints), None),
        "own gradient": (given_its_gradient, None),
        "weight averaging": (averaged, None),
        "instance norm": (lambda: score(train(instance_norm())), None),
        "no running statistics": (lambda: score(train(with_norm(track_running_stats=False))), None),
    }
)
def test_evaluation_in_training_mode(expect, program, verdict):
    expect(program, "missing_eval", verdict)


@pytest.mark.quick
def test_the_finding_names_the_line_that_called_the_model(checked):
    def program():
        model = train(through(lambda self, x: functional.dropout(x, training=self.training)))
        with torch.no_grad():
            scores = model(batch())  # evaluates
        scores.tolist()

    [finding] = checked(program)
    assert f"called   {__file__}:{line_of('# evaluates', __file__)}\n" in finding["report"]


def evaluated_at_times(model, then):
    def evaluate(step):
        if step % 5 == 4:
            score(model.eval())
            then(model)

    train(model, steps=20, after=evaluate)


@cases(
    {
        "dropout": (lambda: evaluated_at_times(with_dropout(), id), "hint from step 5 on"),
        "batch norm": (lambda: evaluated_at_times(with_norm(), id), "hint aten::batch_norm"),
        "train": (lambda: evaluated_at_times(with_dropout(), nn.Module.train), None),
        "frozen norm": (
            lambda: evaluated_at_times(with_norm(), lambda m: m.train()[1].eval()),
            None,
        ),
        "from the start": (lambda: train(with_dropout().eval()), None),
    }
)
def test_training_in_eval_mode(expect, program, verdict):
    expect(program, "missing_train", verdict)


def shifted(model, shifts, steps=60):
    shift = itertools.cycle(shifts)

    def loss(model, x):
        return functional.cross_entropy(model(x + next(shift)), labels_of(x))

    score(train(model, loss, steps, rate=0.001).eval(), batch() + shifts[0])


def loaded_without_buffers():
    restored = with_norm()
    restored.load_state_dict(dict(train(with_norm()).named_parameters()), strict=False)
    score(restored.eval())


def trained_with_a_frozen_norm():
    score(train(with_norm().eval()))


@cases(
    {
        "slow momentum": (lambda: shifted(with_norm(momentum=0.001), [4]), "hint do not fit"),
        "two kinds of input": (lambda: shifted(with_norm(), [4, -4]), "hint do not fit"),
        "not loaded": (loaded_without_buffers, "hint never been updated"),
        "fitting": (lambda: shifted(with_norm(), [4]), None),
        "first steps": (lambda: shifted(with_norm(), [8], steps=12), None),
        "copied": (lambda: score(copy.deepcopy(train(with_norm())).eval()), None),
        "fresh": (lambda: score(with_norm().eval()), None),
        "frozen": (trained_with_a_frozen_norm, None),
    }
)
def test_running_statistics(expect, program, verdict):
    expect(program, "running_stats", verdict)
