"""What an op costs the GPU, as the simulated one counts it."""

import contextlib

import pytest
import torch
import torch_simple_trace as st
from gpu import counted, only_simulated, work_waits_to_be_asked_for
from harness import ROOT, python
from torch import nn

pytestmark = only_simulated

MODES = {
    "nan": {"nan": True},
    "check": {"check": True},
    "norms": {"norms": True, "output": "run.trace"},
    "hashes": {"norms": True, "hashes": True, "output": "run.trace"},
    "rows": {"rows": True, "output": "run.trace"},
}


def transformer():
    layers = [nn.TransformerEncoderLayer(32, 2, 64, batch_first=True) for _ in range(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 10)), torch.ones(4, 8, 32)


def convolutions():
    blocks = [nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True)) for _ in "ab"]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(64, 10)), torch.ones(4, 4, 8, 8)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("make", [transformer, convolutions])
def test_a_training_step_adds_launches_and_nothing_else(make, mode):
    model, x = (each.cuda() for each in make())
    labels = torch.zeros(4, dtype=torch.long).cuda()
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        with torch.autocast("cuda", torch.bfloat16, enabled=make is transformer):
            nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    def cost(tracing):
        with tracing:
            step()
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            with work_waits_to_be_asked_for(), counted() as counts:
                step()
        return counts | {"peak": torch.cuda.max_memory_allocated()}

    plain = cost(contextlib.nullcontext())
    traced = cost(st.simple_trace(**MODES[mode]))
    assert 0 < traced["own launches"] <= 1.2 * plain["launches"]
    assert traced == plain | {
        "launches": plain["launches"] + traced["own launches"],
        "own launches": traced["own launches"],
    }


def test_a_foreach_op_is_one_launch_and_views_and_zeros_are_none():
    tensors = [torch.ones(9).cuda() for _ in range(100)]
    with st.simple_trace(**MODES["hashes"]):
        torch._foreach_add_(tensors, 1)
        with counted() as counts:
            torch._foreach_add_(tensors, 1)
            tensors[0].view(3, 3).t()[1].to("cuda")
            torch.zeros_like(tensors[0])
    assert counts["own launches"] == 1


def test_a_plain_recording_never_touches_the_gpu():
    x = torch.ones(4).cuda()
    x.neg()
    with st.simple_trace(output="run.trace"), counted() as counts:
        x.neg()
    assert {name for name, count in counts.items() if count} == {"launches"}


def test_a_small_write_to_a_large_cache_reads_the_new_values_and_allocates_nothing():
    cache, position = torch.zeros(1024, 128).cuda(), torch.tensor([3]).cuda()
    new = torch.full((1, 128), torch.nan).cuda()
    with st.simple_trace(nan=True, output="run.trace"):
        cache.index_copy_(0, position, new)
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        with counted() as counts:
            cache.index_copy_(0, position, new)
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
    [*_, [result]] = (call["outputs"] for call in st.load("run.trace") if call["depth"] == 0)
    assert counts["own launches"] == 1 and result["partial"]["nan"] == 128 and "nan" not in result


def test_check_adds_at_most_three_launches_in_five_to_a_step_of_gpt2():
    code = "import gpu, modes; step = gpu.gpt2_step(); step()\n" + "".join(
        f"print(gpu.launches(step, modes.MODES[{mode!r}]))\n" for mode in ("untraced", "check")
    )
    plain, checked = map(int, python(code, env={"PYTHONPATH": ROOT / "benchmarks"}).stdout.split())
    assert plain < checked <= 1.6 * plain
