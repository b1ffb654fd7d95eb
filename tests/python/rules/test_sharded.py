"""The rules on models that FSDP or tensor parallelism has split, and on exchanges between ranks."""

import pytest
from harness import PROGRAMS, assert_verdict, command, findings, python_file, sampled, torchrun

FAULTS = {
    "healthy": ("", None),
    "empty shard": ("", None),
    "cut": ("no_gradient", "hint detach()"),
    "broadcast": ("broadcast", "certain 256 pairs"),
    "softmax": ("double_activation", "certain applied twice"),
    "replaced": (
        "not_updated",
        "certain 3 more parameters do not learn, because the optimizer holds",
    ),
    "left out": ("not_updated", "hint Net.body.weight"),
    "cleared": ("not_updated", "certain cleared before"),
    "no step": ("not_updated", "hint step()"),
    "stale": ("stale_gradient", "certain Net.body.weight"),
    "spike": ("spike", "hint in step 11"),
}


@pytest.mark.parametrize("strategy", sampled(["fsdp", "tensor", "dtensor"], ci=["fsdp", "dtensor"]))
def test_a_split_model_has_the_findings_of_a_plain_one(strategy):
    torchrun(PROGRAMS / "sharded_faults.py", strategy, *FAULTS, "nan", "state", warm="compiler")
    for fault, (rule, verdict) in FAULTS.items():
        assert_verdict(findings(fault), rule, verdict)
    assert findings("nan")[0]["harm"] == "reaches the loss that backward() starts from"
    assert findings("state")[0]["harm"].startswith("reaches the optimizer's")


def test_the_verdict_on_flat_parameters_says_what_they_hide():
    torchrun(PROGRAMS / "sharded_faults.py", "flat", "healthy", "stale", warm="compiler")
    assert findings("healthy") == []
    assert "FullyShardedDataParallel hides" in command("check", "healthy").stdout
    assert_verdict(findings("stale"), "stale_gradient", "certain Net._flat_param")


def test_copies_that_drift_under_tensor_parallelism_are_told_from_shards():
    verdicts = {
        "torch": None,
        "torch, other batches": "hint Block.norm.weight",
        "by hand": None,
        "by hand, not summed": "hint Block.norm.weight",
        "by hand, one clips": "hint Block.norm.weight was equal",
    }
    torchrun(PROGRAMS / "tensor_parallel_ranks.py", *verdicts, warm="compiler")
    for way, verdict in verdicts.items():
        found = findings(way)
        assert_verdict(found, "ranks_differ", verdict)
        assert all(name.startswith("Block.norm") for one in found for name in one["parameters"])


def test_each_rank_of_an_all_to_all_must_expect_what_its_peers_send():
    for rank in "01":
        python_file(PROGRAMS / "exchanging_ranks.py", env={"RANK": rank}, warm="torch")
    wrong = "certain sending [3,9] elements and expecting [3,9]"
    for way, verdict in {
        "splits": None,
        "lists": None,
        "equal": "certain sending [6,6] elements and expecting [6,6]",
        "splits wrong": wrong,
        "lists wrong": wrong,
    }.items():
        assert_verdict(findings(way), "collective", verdict)
