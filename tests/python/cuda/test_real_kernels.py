"""What only a real GPU can show: kernels that compute, and blocks that run side by side."""

import json
import sys

import pytest
import torch
import torch_simple_trace as st
from diffing import diff
from gpu import SIMULATED
from harness import command, findings, without_ids
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

pytestmark = pytest.mark.skipif(SIMULATED, reason="the simulated GPU computes nothing")


def train(device, steps=3, activation=torch.tanh):
    torch.manual_seed(0)
    first, second = nn.Linear(64, 256), nn.Linear(256, 8)
    model = nn.ModuleList([first, second]).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    for _ in range(steps):
        x = torch.randn(512, 64).to(device)
        second(activation(first(x))).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [parameter.detach().cpu() for parameter in model.parameters()]


@pytest.mark.parametrize("option", ["nan", "hashes", "rows"])
def test_training_gives_the_same_bits(option):
    plain = train("cuda")
    with st.simple_trace(norms=True, output="run.trace", **{option: True}):
        traced = train("cuda")
    assert all(map(torch.equal, plain, traced))


def test_a_nan_that_a_kernel_computes_is_named_with_its_line():
    x = torch.linspace(-1, 1, 3_000_000, device="cuda")
    with st.simple_trace(norms=True, output="run.trace"):
        root, line = x.sqrt(), sys._getframe().f_lineno
        (root * 2).sum().item()
    found = json.loads(command("nan", "run.trace", "--json", check=False).stdout)
    assert (found["origin"]["op"], found["origin"]["line"]) == ("aten::sqrt", line)
    assert found["origin"]["outputs"][0]["nan"] == 1_500_000


def test_two_runs_agree_until_their_kernels_differ():
    for name, activation in ("a", torch.tanh), ("b", torch.tanh), ("c", torch.sigmoid):
        with st.simple_trace(norms=True, hashes=True, output=f"{name}.trace"):
            train("cuda", activation=activation)
    assert command("diff", "a.trace", "b.trace").stdout.startswith("No difference")
    assert "aten::sigmoid" in command("diff", "a.trace", "c.trace", check=False).stdout


@pytest.mark.parametrize("streams", [1, 8])
def test_blocks_that_race_always_give_the_same_statistics(streams):
    torch.manual_seed(0)
    sources = [torch.randn(size).cuda() for size in (17, 70_001, 1_000_003, 20_000_001)]
    lanes = [torch.cuda.Stream() for _ in range(streams)]
    torch.cuda.synchronize()
    with st.simple_trace(norms=True, hashes=True, output="run.trace"):
        for turn in range(500):
            with torch.cuda.stream(lanes[turn % streams]):
                for source in sources:
                    source.neg()
    calls = without_ids(st.load("run.trace"))
    seen = {json.dumps(call["outputs"]) for call in calls if call["depth"] == 0}
    with st.simple_trace(hashes=True, output="cpu.trace"):
        for source in sources:
            source.cpu().neg()
    on_cpu = [call for call in st.load("cpu.trace") if call["op"] == "aten::neg"]
    assert len(seen) == len(sources)
    assert {json.loads(each)[0]["hash"] for each in seen} == {
        call["outputs"][0]["hash"] for call in on_cpu
    }


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_healthy_training_with_fused_kernels_has_no_finding_and_no_difference(backend, graphs):
    def train_with_attention():
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(128, 2, 256, dropout=0, batch_first=True).cuda()
        optimizer = torch.optim.AdamW(layer.parameters(), fused=True)
        # The first steps overflow, and efficient attention pads 50 tokens to 64.
        scaler = torch.amp.GradScaler(init_scale=2.0**24)
        batches = torch.randn(20, 4, 50, 128).cuda()
        with sdpa_kernel(getattr(SDPBackend, backend)):
            mixed = torch.autocast("cuda", torch.float16, cache_enabled=False)
            with mixed:
                model = torch.cuda.make_graphed_callables(layer, (batches[0],)) if graphs else layer
            for batch in batches[1:]:
                with mixed:
                    loss = (model(batch) - batch).square().mean()
                scaler.scale(loss).backward()
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(layer.parameters(), 1.0).item()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()

    for name in "ab":
        with st.simple_trace(check=True, hashes=True, output=f"{name}.trace"):
            train_with_attention()
    assert [one["message"] for one in findings("a.trace") if one["certain"]] == []
    # Attention's backward pass adds in no fixed order, but its forward pass repeats.
    first = diff()["first_difference"]
    assert first is None or first["a"]["phase"] == "backward"
