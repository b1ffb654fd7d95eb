"""What should differ and repeats, and what should repeat and differs."""

import itertools

import pytest
import torch
from classifier import (
    batch,
    cross_entropy,
    labels_of,
    mlp,
    train,
    train_in_closures,
    train_in_parts,
)
from harness import PROGRAMS, assert_verdict, cases, findings, messages, python_file, torchrun
from torch import nn
from torch.nn import functional
from torch.utils import data
from torch.utils.checkpoint import checkpoint


def on_batches(batches):
    def program():
        stream = iter(batches(batch(256)))
        train(mlp(), lambda model, _: cross_entropy(model, next(stream)), steps=24)

    return program


def epochs(set_epoch):
    def batches(rows):
        sampler = data.DistributedSampler(rows, num_replicas=2, rank=0)
        for epoch in itertools.count():
            sampler.set_epoch(epoch * set_epoch)
            yield from data.DataLoader(rows, 32, sampler=sampler)

    return on_batches(batches)


def again(copy):
    return on_batches(lambda rows: (copy(x) for x in batch(512).split(32) for _ in range(2)))


def shuffled_whole(rows):
    rows = rows.round()
    while True:
        yield from rows[torch.randperm(len(rows))].split(64)


def reseeded(period, train=train):
    return lambda: train(mlp(), after=lambda step: step % period or torch.manual_seed(0))


def with_fixed_noise():
    model = mlp()

    @torch.no_grad()
    def validate(step):
        model(torch.randn(32, 6, generator=torch.Generator().manual_seed(1)))

    train(model, after=validate)


def sweep():
    for rate in (0.01, 0.02, 0.03, 0.04):
        torch.manual_seed(0)
        train(mlp(), rate=rate, steps=6)


@cases(
    {
        "seeded in each step": (reseeded(1), "hint draws the same numbers"),
        "seeded in each epoch": (reseeded(4), "hint draws the same numbers"),
        "in a closure": (reseeded(1, train_in_closures), "hint draws the same numbers"),
        "no set_epoch": (epochs(set_epoch=False), "hint in the same order"),
        "copies": (again(torch.clone), "hint more than once in a row"),
        "set_epoch": (epochs(set_epoch=True), None),
        "two steps on one batch": (again(lambda x: x), None),
        "full batch": (on_batches(itertools.repeat), None),
        "shuffled full batch": (
            on_batches(lambda rows: (rows[torch.randperm(256)] for _ in itertools.count())),
            None,
        ),
        "shuffled whole, then sliced": (on_batches(shuffled_whole), None),
        "not shuffled": (on_batches(lambda rows: itertools.cycle(rows.split(64))), None),
        "fixed validation noise": (with_fixed_noise, None),
        "a sweep from one seed": (sweep, None),
    }
)
def test_repeated_draws_and_batches(expect, program, verdict):
    expect(program, "repeated_data", verdict)


@pytest.mark.parametrize(
    ("generator", "verdict"),
    [("inherited", "hint Workers draw the same"), ("default", None), ("by index", None)],
)
def test_workers_that_draw_alike(generator, verdict):
    done = python_file(PROGRAMS / "noisy_workers.py", generator, trace="check,output=run.trace")
    found = findings(".")
    assert_verdict(found, "repeated_data", verdict)
    assert messages(done) == [f"simple-trace: {one['report'].splitlines()[0]}" for one in found]


def test_ranks_that_share_their_batches():
    torchrun(PROGRAMS / "sampled_ranks.py")
    assert_verdict(findings("shared"), "repeated_data", "hint the same on rank 1")
    assert findings("split") == findings("apart") == []


def checkpointed(middle, reads_sign, train, **options):
    def program():
        signs = []

        def loss(model, x):
            total = 0
            for sign in (1, -1):
                signs.append(sign)
                scores = checkpoint(
                    lambda x, own=sign: model(x + (signs[-1] if reads_sign else own)),
                    batch().requires_grad_(),
                    **options,
                )
                total += functional.cross_entropy(scores, labels_of(x))
            return total

        train(mlp(middle, nn.ReLU()), loss)

    return program


@pytest.mark.quick
@pytest.mark.parametrize("reentrant", [False, True])
@cases(
    {
        "random state": ((nn.Dropout(), False, False, train), "hint other values"),
        "changed state": ((nn.Identity(), True, True, train), "hint aten::add"),
        "in parts": ((nn.Dropout(), False, False, train_in_parts), "hint other values"),
        "dropout": ((nn.Dropout(), False, True, train), None),
        "dropout in parts": ((nn.Dropout(), False, True, train_in_parts), None),
        "batch norm": ((nn.BatchNorm1d(32), False, True, train), None),
    }
)
def test_a_checkpoint_that_recomputes_other_values(expect, reentrant, program, verdict):
    middle, reads_sign, preserves, loop = program
    options = {"use_reentrant": reentrant, "preserve_rng_state": preserves}
    expect(checkpointed(middle, reads_sign, loop, **options), "recompute_differs", verdict)
