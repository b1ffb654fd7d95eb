"""`export --format perfetto`."""

import json
from pathlib import Path

import pytest
import torch
import torch_simple_trace as st
from harness import ROOT, command, enclosing, findings, torchrun
from torch import nn


def events_of(*paths):
    command("export", *paths, "--format", "perfetto", "-o", "zeit läuft.json")
    return json.loads(Path("zeit läuft.json").read_text())["traceEvents"]


@pytest.mark.quick
def test_steps_and_modules_enclose_their_ops_beside_counters_and_findings():
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters())
    losses = []
    with st.simple_trace(check=True, output="run.trace"):
        for step in range(4):
            loss = (model(torch.ones(64, 4)).square().mean() - 99 * (step == 3)).sqrt()
            loss.backward()
            losses.append(loss.item())
            optimizer.step()
            optimizer.zero_grad()
    events = events_of("run.trace")
    ops = [(event, outer) for event, outer in enclosing(events) if "args" in event]
    assert [event["name"] for event, _ in ops] == [call["op"] for call in st.load("run.trace")]
    assert [outer for event, outer in ops if event["name"] == "aten::tanh"] == [
        [f"step {step}", "forward", "Sequential", "Sequential.0", "Sequential.0.1"]
        for step in range(4)
    ]

    def counted(name):
        return [
            value for event in events if event["name"] == name for value in event["args"].values()
        ]

    assert counted("loss") == pytest.approx(losses[:3])
    memory = json.loads(command("memory", "run.trace", "--json").stdout)
    assert max(counted("memory on cpu")) == memory["devices"][0]["peak_bytes"]
    [found], [mark] = findings("run.trace"), [event for event in events if event["ph"] == "i"]
    assert (
        mark["name"] == f"nan: {found['message']}"
        and mark["ts"] == ops[found["at"]["index"]][0]["ts"]
    )


def test_all_ranks_are_in_one_file():
    torchrun(ROOT / "examples/one_bad_rank.py", trace="norms,output=run.trace", warm="compiler")
    events = events_of(".")
    assert len(events) == len(events_of("run.rank0.trace", "run.rank1.trace"))
    ranks = {event["args"]["name"]: event["pid"] for event in events if event["ph"] == "M"}
    assert sorted(ranks) == ["rank 0", "rank 1"]
    assert {event["pid"] for event, _ in enclosing(events) if event["name"] == "step 1"} == set(
        ranks.values()
    )
    assert next(event["pid"] for event in events if event["ph"] == "i") == ranks["rank 1"]
