"""When the diff may say "No difference", and when it must not."""

import json
import threading
from pathlib import Path

import pytest
import torch
import torch_simple_trace as st
from diffing import X, diff, first, record, record_kept, report, untraced
from harness import ROOT, SWEEPS, command, long_limit, python, python_file
from torch import nn


def only_clamped(b):
    y = X.exp() * (2 + b)
    y.clamp(max=0)
    return y


@pytest.mark.quick
@pytest.mark.parametrize("options", [{}, {"timing": False}, {"norms": False}, {"keep": "256KB"}])
def test_a_tensor_that_outlives_the_recording_is_a_result(options):
    record_kept(only_clamped, **options)
    assert first() == ("argument", "mul.Tensor", "mul.Tensor")


@pytest.mark.parametrize("options", [{}, {"timing": False}])
def test_the_same_tensor_has_healed_once_it_is_freed(options):
    record(only_clamped, **options)
    assert report().startswith("No difference.") and diff()["healed"] == 1


def test_a_result_is_seen_to_survive_its_thread_and_among_thousands():
    def program(b):
        kept = [X + n for n in range(1000)]
        thread = threading.Thread(target=lambda: kept.append(only_clamped(b)))
        thread.start()
        thread.join()
        return kept

    record_kept(program)
    assert first() == ("argument", "mul.Tensor", "mul.Tensor")


def test_a_result_of_an_earlier_block_counts_although_it_was_freed_later():
    for name in "ab":
        for differs in name == "b", False:
            with st.simple_trace(hashes=True, output=f"{name}.trace"):
                result = only_clamped(differs)
            del result
    assert first() == ("argument", "mul.Tensor", "mul.Tensor")


ENDING = """
import os, sys, torch
y = torch.arange(4.0) * {scale}
(y + 1).clamp(max=1)
{ending}
"""


@pytest.mark.parametrize(
    ("ending", "start"),
    [
        ("", "First difference"),
        ("del y", "No difference."),
        ("os.kill(os.getpid(), 9)", "No difference."),
        ("y.sum().item(); os.kill(os.getpid(), 9)", "First difference"),
    ],
)
def test_only_a_process_that_exits_keeps_its_tensors(ending, start):
    for name, scale in ("a", 2), ("b", 3):
        program = ENDING.format(scale=scale, ending=ending)
        warm = "torch" if "kill" in ending else None  # Python's own end frees tensors
        python(program, trace=f"hashes,output={name}.trace", check=False, warm=warm)
    assert report().startswith(start)


def test_a_successor_excuses_a_difference_in_an_older_recording_too():
    paths = [ROOT / f"tests/fixtures/version1_clamped_{side}.trace" for side in "ab"]
    said = command("diff", *paths, check=False).stdout
    assert said.startswith("No difference") and "aten::add" in said


@pytest.mark.parametrize("flags", [[], ["--rtol", "1e-3"]])
def test_generate_with_other_tokens(flags):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=256, num_hidden_layers=2, initializer_range=0.2, **sizes)
    model, prompt = LlamaForCausalLM(config).eval(), torch.randint(3, 256, (1, 6))

    def program(b):
        model.model.layers[1].self_attn.scaling = 1.0 if b else 0.25
        return model.generate(prompt, max_new_tokens=6, do_sample=False, pad_token_id=0)

    assert not torch.equal(*record_kept(program))
    found = diff(*flags)["first_difference"]
    assert "scale is 0.25 in a and 1.0 in b" in found["explanation"]
    assert found["b"]["module"].endswith("layers.1.self_attn")


def blow_up(rate):
    model = nn.Sequential(nn.Linear(16, 4), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), rate)
    for _ in range(12):
        optimizer.zero_grad()
        loss = model(X).square().mean()
        loss.backward()
        optimizer.step()
    assert loss.isnan().item()
    return loss.item()


@pytest.mark.parametrize("norms", [True, False])
def test_two_nans_are_no_agreement(norms):
    record(lambda b: blow_up(50 + b), norms=norms)
    assert first() == ("argument", "add_.Tensor", "add_.Tensor")
    record(lambda b: blow_up(50), norms=norms)
    assert diff(paths=["a.trace"] * 2)["not_compared"]["nan"] > 0
    assert "both runs end in NaN" in diff(paths=["a.trace"] * 2)["incomplete"]


def write_a_row(y, b):
    if b:
        y[3].zero_()
    return y


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        (lambda y, b: y.softmax(0) if b else y, ("other_op", "tanh", "_softmax")),
        (lambda y, b: y if b else y * 2, ("other_op", "mul.Tensor", "tanh")),
        (lambda y, b: y.clamp_(min=0) if b else y, ("overwritten", "tanh", "clamp_")),
        (write_a_row, ("overwritten", "tanh", "zero_")),
        (lambda y, b: y.clone() if b else y, None),
        (lambda y, b: (y, y.softmax(0)) if b else y, None),
        (lambda y, b: (y, torch.zeros(16).add_(y.mean(0))) if b else y, None),
    ],
)
def test_a_last_op_that_only_one_run_has(last, expected):
    record_kept(lambda b: last((X @ X).tanh(), b))
    assert first() == expected
    assert expected or report().startswith("No difference.")


def test_runs_that_end_with_different_reductions():
    record_kept(lambda b: X.exp().sum() if b else X.exp().mean())
    assert first() == ("other_op", "mean", "sum")


def by_parts(y):
    result = torch.empty(16, 16)
    result[:8], result[8:] = y[8:], y[:8]
    return result


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (lambda y: y, lambda y: y.mean(0)),
        (lambda y: y, lambda y: y.t()),
        (lambda y: y, lambda y: y[:-1]),
        (lambda y: torch.cat([y[:8], y[8:]]), by_parts),
    ],
)
def test_last_results_that_cannot_be_compared_are_not_called_equal(a, b):
    record_kept(lambda is_b: (b if is_b else a)((X @ X).tanh()))
    assert not report().startswith("No difference")


@pytest.mark.parametrize("b_is_wrong", [False, True])
def test_values_that_are_written_to_another_slot(b_is_wrong):
    def program(b):
        result = torch.zeros(4, 16)
        for n in range(4):
            result[3 - n if b and b_is_wrong else n] = X[n].exp()
        return result

    record_kept(program)
    assert first() == (("other_place", "copy_", "copy_") if b_is_wrong else None)


def test_a_longer_table_that_one_run_keeps_is_no_result():
    def program(b):
        table = torch.arange(64.0 if b else 16.0).sin()
        return X * table[:16], b and table

    record_kept(program)
    assert report().startswith("No difference.")


def test_activations_that_a_port_lays_out_differently_are_no_results():
    weight, x = X.clone().requires_grad_(), X.view(2, 8, 16)

    def program(b):
        if b:
            return (x @ weight).tanh().sum(1)
        return (x.transpose(0, 1).contiguous() @ weight).tanh().sum(0)

    record_kept(program)
    assert report("--rtol", "1e-4").startswith("No difference")


@pytest.mark.parametrize("decay", [0.01, 0.5])
def test_a_fused_optimizer_against_a_plain_one(decay):
    def program(b):
        model = nn.Sequential(nn.Linear(16, 8), nn.Linear(8, 4))
        options = {"fused": b, "weight_decay": decay if b else 0.01}
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, **options)
        for _ in range(3):
            optimizer.zero_grad()
            model(X).square().mean().backward()
            optimizer.step()
        return model, optimizer

    record_kept(program)
    assert report("--rtol", "1e-4").startswith("No diff" if decay == 0.01 else "First")


def test_a_run_that_goes_on_is_not_called_equal():
    def program(b):
        x = X.clone()
        for _ in range(3 + b):
            x.mul_(0.5).sin_()
        return x

    record_kept(program)
    assert first() is None and report().startswith("Incomplete: b goes on after a ends")


@pytest.mark.parametrize(
    "make",
    [
        lambda b: torch.tensor([50_000, 50_001 + b]),
        lambda b: torch.tensor([1, 1e31 * (1 + b)]),
        lambda b: torch.tensor([1, torch.inf if b else -torch.inf]),
    ],
    ids=["tokens", "huge", "infinite"],
)
def test_a_tolerance_does_not_hide(make):
    record_kept(make)
    assert first("--rtol", "0.01")[0] == "input"


def overwritten_part(b):
    buffer = torch.zeros(4, 16)
    buffer[1] = X[0] + b
    buffer[1] = X[0]
    return buffer


def unwritten_part(b):
    buffer = torch.empty(20, 16)
    buffer.numpy()[:] = b
    return buffer.index_copy_(0, torch.arange(16), X)


@pytest.mark.parametrize("program", [overwritten_part, unwritten_part])
def test_what_is_left_in_a_living_buffer_is_no_result(program):
    record_kept(program)
    assert report().startswith("No difference.")


def test_a_gradient_that_is_only_rounding_error_is_within_any_tolerance():
    def program(b):
        bias = torch.zeros(16, requires_grad=True)
        scores = X @ (X + bias).T
        (scores / 3 if b else scores * (1 / 3)).softmax(-1).mul(X).sum().backward()
        return bias.grad

    a, b = record_kept(program)
    assert (a - b).norm() > 0.1 * a.norm()
    assert first("--rtol", "1e-4") is None


@pytest.mark.quick
def test_what_was_not_compared_is_always_counted():
    record(lambda b: X.sin())
    assert diff()["not_compared"] == {} and "Ops not compared: none." in report()
    record(lambda b: (X.sin(), b and X.cos().sum()))
    assert diff()["not_compared"] == {"no_counterpart": 2}
    assert "Ops not compared: 2 ops with no counterpart in the other run." in report()


def test_runs_without_values_are_not_called_equal():
    x = untraced(lambda: X.to("meta"))
    record(lambda b: x.sin().cos())
    assert diff()["not_compared"] == {"no_values": 2} and report().startswith("Incomplete")
    for name in "ab":
        Path(f"{name}.trace").unlink()
    record(lambda b: X.sin(), hashes=False, norms=False)
    assert "values were not recorded" in report() and diff()["incomplete"] is None
    assert command("diff", "a.trace", "b.trace", "--strict", check=False).returncode == 3


@long_limit
def test_a_seeded_slice_of_the_mutations():
    options = "--faults", 30, "--correct", 30, "--without", "compiled"
    done = python_file(SWEEPS / "mutation/mutate.py", *options, warm="models")
    assert json.loads(done.stdout.splitlines()[-1])["correct"] == {"no difference": 30}
