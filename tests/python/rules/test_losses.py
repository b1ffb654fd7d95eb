"""Losses that are given the wrong values, axes, terms or labels."""

import itertools

import pytest
import torch
from classifier import (
    Custom,
    batch,
    cross_entropy,
    labels_of,
    mlp,
    train,
    train_in_closures,
    train_in_parts,
)
from harness import cases
from torch import nn
from torch.nn import functional


def scores():
    return torch.randn(8, 4, requires_grad=True) * 2


def labels():
    return torch.randint(4, (8,))


def chances():
    return torch.rand(8, 4).softmax(1)


def ctc(inputs):
    return functional.ctc_loss(inputs[:, None], torch.tensor([[1, 2]]), [8], [2])


def divergence(*arguments, **options):
    return functional.kl_div(*arguments, reduction="batchmean", **options)


def binary(targets):
    return functional.binary_cross_entropy_with_logits(scores(), targets)


def one_hot(model, x):
    return functional.binary_cross_entropy_with_logits(model(x), (x[:, :4] > 0).float())


@pytest.mark.quick
@cases(
    {
        "scores": (lambda: functional.nll_loss(scores(), labels()), "hint raw scores"),
        "chances": (lambda: functional.nll_loss(chances(), labels()), "hint given probabilities"),
        "ctc": (lambda: ctc(scores()), "hint aten::ctc_loss"),
        "divergence": (lambda: divergence(chances(), chances()), "hint aten::kl_div"),
        "counts": (lambda: divergence(chances().log(), chances() * 9), "hint targets"),
        "signs": (lambda: binary(torch.randn(8, 4).sign()), "hint between -1 and 1"),
        "one class": (
            lambda: functional.cross_entropy(scores()[:, :1], labels() * 0),
            "hint a single class",
        ),
        "relu": (lambda: train(mlp(last=[nn.ReLU()])), "hint the result of a relu"),
        "sigmoid": (lambda: train(mlp(last=[nn.Sigmoid()])), "hint the result of a sigmoid"),
        "softmax as binary logits": (
            lambda: train(mlp(last=[nn.Softmax(1)]), one_hot),
            "hint of a softmax",
        ),
        "logged": (lambda: functional.nll_loss(scores().log_softmax(1), labels()), None),
        "gather": (lambda: functional.nll_loss(scores(), labels(), reduction="none"), None),
        "log_target": (lambda: divergence(chances().log(), chances().log(), log_target=True), None),
        "soft": (lambda: binary(chances()), None),
        "a slice in range": (lambda: binary(torch.cat([chances(), -chances()])[:8]), None),
        "negative likelihood": (
            lambda: functional.gaussian_nll_loss(chances(), chances(), chances() / 10),
            None,
        ),
        "scaled tanh": (
            lambda: train(mlp(), lambda m, x: cross_entropy(lambda x: 30 * m(x).tanh(), x)),
            None,
        ),
    }
)
def test_a_loss_outside_its_domain(expect, program, verdict):
    expect(program, "loss_domain", verdict)


def picked(normalise, rows=32):
    def loss(model, x):
        return functional.nll_loss(normalise(model(x[:rows])), labels_of(x[:rows]))

    return lambda: train(mlp(), loss)


def on_sequences(run, **layers):
    """Sixteen sequences of two positions."""
    model = Custom(run, head=nn.Linear(6, 4), **layers)
    return lambda: train(
        model, lambda m, x: functional.cross_entropy(m(x.view(16, 2, 6)), labels_of(x[:16]))
    )


def attention(dimension, keys=2):
    def run(self, x):
        query, key, value = self.qkv(x).chunk(3, -1)
        weights = (query @ key[:, :keys].mT / 2).softmax(dimension)
        return self.head((weights @ value[:, :keys]).mean(1))

    return on_sequences(run, qkv=nn.Linear(6, 18))


def pooling(dimension):
    def run(self, x):
        return self.head((self.gate(x).softmax(dimension) * x).sum(1))

    return on_sequences(run, gate=nn.Linear(6, 1))


def recurrent(batch_first, arrange=lambda x: x):
    def run(self, x):
        return self.head(arrange(self.rnn(arrange(x))[0])[:, -1])

    return on_sequences(run, rnn=nn.LSTM(6, 6, batch_first=batch_first))


def encoder(batch_first):
    layer = nn.TransformerEncoderLayer(6, 2, 8, dropout=0, batch_first=batch_first)
    return on_sequences(lambda self, x: self.head(self.layer(x).mean(1)), layer=layer)


TABLE = torch.linspace(0, 1, 600).view(100, 1, 6)


def with_positions(choose):
    layer = nn.TransformerEncoderLayer(6, 2, 8, dropout=0, batch_first=True)
    return on_sequences(lambda self, x: self.head(self.layer(x + choose(x)).mean(1)), layer=layer)


def decided(decide):
    def program():
        model = train(nn.Linear(6, 1), lambda m, x: functional.mse_loss(m(x), x[:, :1]))
        decide(model(batch())).tolist()

    return program


@cases(
    {
        "over the samples": (picked(lambda y: y.log_softmax(0)), "hint dimension 0 of"),
        "square": (picked(lambda y: y.log_softmax(0), rows=4), "hint the shape [4,4]"),
        "through a log": (picked(lambda y: (y.softmax(0) + 1e-9).log()), "hint loss's classes"),
        "before a distance": (
            lambda: train(mlp(), lambda m, x: functional.mse_loss(m(x).softmax(0), x[:, :4])),
            "hint loss's classes",
        ),
        "attention over the queries": (attention(1), "hint the next product"),
        "pooling over one": (pooling(-1), "hint has the length 1"),
        "recurrent": (recurrent(batch_first=False), "hint 2 sequences of length 16"),
        "encoder": (encoder(batch_first=False), "hint takes the samples"),
        "positions": (with_positions(lambda x: TABLE[: len(x)]), "hint positions are added"),
        "reshape": (lambda: torch.ones(2, 5, 3).view(2, 3, 5), "hint [2,5,3] becomes [2,3,5]"),
        "one score": (decided(lambda y: y.argmax(1)), "hint always 0"),
        "over the classes": (picked(lambda y: y.log_softmax(1)), None),
        "transposed": (picked(lambda y: y.T.log_softmax(0).T, rows=4), None),
        "attention": (attention(-1), None),
        "a single key": (attention(-1, keys=1), None),
        "attention pooling": (pooling(1), None),
        "batch first": (recurrent(batch_first=True), None),
        "sequence first": (recurrent(False, lambda x: x.transpose(0, 1)), None),
        "encoder, batch first": (encoder(batch_first=True), None),
        "positions by length": (with_positions(lambda x: TABLE[: x.shape[1], 0]), None),
        "a size of one": (lambda: torch.ones(2, 1, 3).view(2, 3, 1), None),
        "heads": (lambda: torch.ones(5, 8, 32).view(5, 32, 8), None),
        "other rows": (lambda: torch.ones(4, 16).view(-1, 4), None),
        "threshold": (decided(lambda y: y > 0), None),
        "the best sample": (decided(lambda y: y.argmax(0)), None),
    }
)
def test_an_op_along_the_wrong_axis(expect, program, verdict):
    expect(program, "wrong_axis", verdict)


def with_term(term, train=train):
    return lambda: train(mlp(), lambda model, x: cross_entropy(model, x) + 0.1 * term(model, x))


def with_number(model, x):
    return cross_entropy(model, x) + model[0].weight.square().sum().item()


def two_heads(combine, train=train):
    def program():
        model = nn.ModuleDict({"classes": mlp(), "sizes": nn.Linear(6, 1)})
        steps = itertools.count()

        def loss(model, x):
            size = functional.mse_loss(model.sizes(x), x[:, :1])
            return combine(cross_entropy(model.classes, x), size, next(steps))

        train(model, loss)

    return program


def monitored(model, x):
    functional.l1_loss(model(x), x[:, :4]).item()
    return cross_entropy(model, x)


class ThroughData(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.sub_(parameter.grad.data, alpha=0.01)


def with_a_learnt_variance():
    model = mlp()
    model.log_variance = nn.Parameter(torch.zeros(()))

    def loss(model, x):
        return cross_entropy(model, x) / model.log_variance.exp() + model.log_variance

    train(model, loss, optimizer=ThroughData(model.parameters()))


def reinforce(model, x):
    chosen = model(x).log_softmax(1)[:, 0]
    return -(chosen * (x[:, 0] - chosen.detach().mean())).mean()


@cases(
    {
        "data": (with_term(lambda m, x: m[0].weight.data.norm()), "hint have left the graph"),
        "detach": (with_term(lambda m, x: m(x).detach().square().mean()), "hint have left"),
        "item": (lambda: train(mlp(), with_number), "hint have left the graph"),
        "left out": (two_heads(lambda one, other, step: one), "hint sizes.weight does not learn"),
        "in parts": (
            with_term(lambda m, x: m[0].weight.data.norm(), train_in_parts),
            "hint have left",
        ),
        "left out in parts": (two_heads(lambda one, *_: one, train_in_parts), "hint sizes.weight"),
        "in a closure": (
            with_term(lambda m, x: m[0].weight.data.norm(), train_in_closures),
            "hint have left",
        ),
        "updated through data": (with_a_learnt_variance, None),
        "penalty": (with_term(lambda m, x: m[0].weight.norm()), None),
        "constant": (with_term(lambda m, x: x.square().mean()), None),
        "both": (two_heads(lambda one, other, step: one + other), None),
        "added later": (two_heads(lambda one, other, step: one + other if step > 9 else one), None),
        "monitored": (lambda: train(mlp(), monitored), None),
        "baseline": (lambda: train(mlp(), reinforce), None),
    }
)
def test_a_term_that_trains_nothing(expect, program, verdict):
    expect(program, "idle_term", verdict)


def language_model(
    split, mix=lambda self, x: x, then=lambda model: None, ignored=-100, train=train, **layers
):
    def program():
        model = Custom(
            lambda self, ids: self.head(mix(self, self.embed(ids))),
            embed=nn.Embedding(20, 8),
            head=nn.Linear(8, 20),
            **layers,
        )

        def loss(model, _):
            logits, labels = split(model, torch.randint(1, 20, (4, 9)))
            return functional.cross_entropy(
                logits.flatten(0, 1), labels.flatten(), ignore_index=ignored
            )

        then(train(model, loss))

    return program


def shifted(model, ids):
    return model(ids[:, :-1]), ids[:, 1:]


def masked(model, ids):
    hidden = torch.rand(ids.shape) < 0.5
    return model(ids.masked_fill(hidden, 0)), ids.masked_fill(~hidden, -100)


def shifted_right(model, ids):
    inputs = ids.new_zeros(ids.shape)
    inputs[:, 1:] = ids[:, :-1]
    return model(inputs), ids


def attend(**options):
    return lambda self, x: x + functional.scaled_dot_product_attention(x, x, x, **options)


def attend_by_hand(mask):
    return lambda self, x: x + mask(x @ x.mT / 3).softmax(-1) @ x


def attend_to_memory(self, x):
    memory = torch.randn(x.shape)
    return x + functional.scaled_dot_product_attention(x, memory, memory)


def both_ways():
    rnn = nn.GRU(8, 4, batch_first=True, bidirectional=True)
    return language_model(shifted, lambda self, x: self.rnn(x)[0], rnn=rnn)


FUTURE = torch.ones(8, 8, dtype=torch.bool).triu(1)


@cases(
    {
        "unshifted": (language_model(lambda m, ids: (m(ids), ids)), "hint learns to copy"),
        "unshifted, padded": (
            language_model(lambda m, ids: (m(ids), ids.masked_fill(ids == 1, -100))),
            "hint learns to copy",
        ),
        "twice": (
            language_model(lambda m, ids: (m(ids[:, :-1])[:, :-1], ids[:, 1:].clone()[:, 1:])),
            "hint shifted twice",
        ),
        "no mask": (language_model(shifted, attend()), "hint see the token"),
        "no mask, by hand": (language_model(shifted, attend_by_hand(lambda y: y)), "hint softmax"),
        "in a closure": (
            language_model(shifted, attend(), train=train_in_closures),
            "hint see the token",
        ),
        "bidirectional": (both_ways(), "hint aten::gru"),
        "shifted": (language_model(shifted), None),
        "in the loss": (language_model(lambda m, ids: (m(ids)[:, :-1], ids[:, 1:])), None),
        "shifted right": (language_model(shifted_right), None),
        "masked model": (language_model(masked, attend()), None),
        "causal": (language_model(shifted, attend(is_causal=True)), None),
        "causal, by hand": (
            language_model(shifted, attend_by_hand(lambda y: y.masked_fill(FUTURE, -1e9))),
            None,
        ),
        "cross-attention": (language_model(shifted, attend_to_memory), None),
    }
)
def test_a_language_model_with_the_wrong_task(expect, program, verdict):
    expect(program, "next_token", verdict)


def generate(end):
    def run(model):
        ids = torch.full((3, 2), 5)
        for _ in range(3):
            is_padding = ids == 1
            chosen = model(ids.masked_fill(is_padding, 0))[:, -1].argmax(-1)
            ids = torch.cat([ids, chosen[:, None]], 1)
            torch.isin(ids[:, -1], torch.tensor([end])).all().item()

    return run


def labelled_beforehand(is_padding):
    def program():
        ids = torch.randint(1, 20, (8, 9))
        labels = ids.masked_fill(is_padding(ids), -100)
        language_model(lambda m, _: (m(ids[:, :-1]), labels[:, 1:]), then=generate(1))()

    return program


def padded(model, ids):
    labels = ids[:, 1:].clone()
    labels[labels == 1] = -100
    return model(ids[:, :-1]), labels


@cases(
    {
        "ignored": (language_model(shifted, then=generate(1), ignored=1), "hint token 1,"),
        "replaced": (language_model(padded, then=generate(1)), "hint token 1,"),
        "before training": (labelled_beforehand(lambda ids: ids == 1), "hint token 1,"),
        "by position": (labelled_beforehand(lambda ids: (ids != 1).long() == 0), None),
        "its own token": (language_model(padded, then=generate(2)), None),
        "nothing ignored": (language_model(shifted, then=generate(1)), None),
    }
)
def test_an_end_token_that_is_never_a_label(expect, program, verdict):
    expect(program, "end_token", verdict)
