"""The rules for silent faults on real models, both healthy and with planted faults."""

from pathlib import Path

import pytest
from harness import (
    command,
    findings,
    is_all_clear,
    long_limit,
    messages,
    python_file,
    sampled,
    torchrun,
)

pytestmark = long_limit

PROGRAMS = Path(__file__).parent / "programs"
TRACE = "check,output=run.trace"


def assert_clean(done):
    assert messages(done) == []
    assert is_all_clear("check", ".")


WAYS = "resnet vit tied experts warm_up accumulation scaled bfloat16 fused foreach"


@pytest.mark.parametrize("way", sampled(WAYS.split(), ci=["scaled"]))
def test_healthy_training_is_clean(way):
    assert_clean(python_file(PROGRAMS / "healthy_training.py", way, trace=TRACE, warm="models"))


@pytest.mark.sweep
def test_healthy_compiled_training_is_clean_as_far_as_it_can_be_seen():
    assert messages(python_file(PROGRAMS / "healthy_training.py", "compiled", trace=TRACE)) == []
    verdict, unseen, _ = command("check", ".").stdout.splitlines()
    assert verdict == "Nothing was found." and "torch.compile has fused" in unseen


@pytest.mark.parametrize("way", sampled(["ddp", "bucket_views", "zero", "fsdp2"], ci=["ddp"]))
def test_healthy_training_on_two_ranks_is_clean(way):
    assert_clean(torchrun(PROGRAMS / "healthy_ranks.py", way, trace=TRACE, warm="models"))


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["trainer", "lightning"])
def test_a_long_run_in_a_framework_is_clean(name):
    assert_clean(python_file(PROGRAMS / f"with_{name}.py", "long", trace=TRACE))


@pytest.mark.sweep
@pytest.mark.parametrize("start", [python_file, torchrun])
def test_the_fine_tune_is_clean_without_a_fault(start):
    assert_clean(start(PROGRAMS / "tuning_with_a_fault.py", "none", trace=TRACE))


# Whether each is certain, and a parameter that it must name.
PLANTED = {
    "no_gradient": (True, "Scorer.body.h.4.ln_1.weight"),
    "not_updated": (True, "Scorer.topic.weight"),
    "update_lost": (False, "Scorer.body.h.5.ln_2.weight"),
    "stale_gradient": (True, "Scorer.body.h.4.ln_1.weight"),
    "broadcast": (True, None),
    "double_activation": (True, None),
    "ranks_differ": (True, "Scorer.body.h.4.ln_1.weight"),
    "spike": (False, None),
    "leak": (False, None),
}


@pytest.mark.parametrize("rule", sampled(PLANTED, ci=["no_gradient"]))
def test_a_fault_planted_in_a_fine_tune_is_found(rule):
    program = PROGRAMS / "tuning_with_a_fault.py"
    start = torchrun if rule == "ranks_differ" else python_file
    done = start(program, rule, trace=TRACE, warm="models")
    [found] = findings(".")
    certain, parameter = PLANTED[rule]
    assert (found["rule"], found["certain"]) == (rule, certain)
    assert parameter is None or parameter in found["parameters"]
    assert (found["message"] in done.stderr) == (rule != "ranks_differ")
    if rule not in ("not_updated", "ranks_differ"):
        line = program.read_text().splitlines()[found["at"]["line"] - 1]
        assert rule in line.partition("#")[2]
