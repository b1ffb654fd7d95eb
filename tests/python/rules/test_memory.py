"""The option `memory`, and the command of that name."""

import collections
import itertools
import json
import signal
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import torch_simple_trace as st
from harness import command, findings, line_of, messages, python
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

MB = 1 << 20


def megabytes(count):
    return torch.ones(count * MB, dtype=torch.uint8)  # made


def account(path="run.trace"):
    [device] = json.loads(command("memory", path, "--json").stdout)["devices"]
    return device


def allocators_peak(program):
    with torch.profiler.profile(profile_memory=True) as profile:
        program()
    events = [one for one in profile.profiler.kineto_results.events() if one.name() == "[memory]"]
    events.sort(key=lambda one: one.start_ns())
    return max(itertools.accumulate(one.nbytes() for one in events))


def train(make_model, shape, run=lambda model, x: model(x), **options):
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    for _ in range(3):
        run(model, torch.randn(shape)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def transformer():
    return nn.Sequential(
        *(nn.TransformerEncoderLayer(64, 4, 256, batch_first=True) for _ in range(4))
    )


def convolutions():
    blocks = ((nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()) for _ in range(8))
    return nn.Sequential(*itertools.chain(*blocks))


def in_checkpoints(model, x):
    for layer in model:
        x = checkpoint(layer, x, use_reentrant=False)
    return x


def many_small_tensors():
    kept = [torch.ones(100) for _ in range(3000)]
    for i in range(3000):
        kept[i] = kept[i].repeat(2)


PROGRAMS = {
    "transformer": lambda: train(transformer, (8, 64, 64)),
    "checkpoints": lambda: train(transformer, (8, 64, 64), in_checkpoints),
    "convolutions": lambda: train(convolutions, (8, 16, 32, 32)),
    "foreach": lambda: train(lambda: nn.Linear(512, 512), (2, 512), foreach=True),
    "recurrent": lambda: train(lambda: nn.GRU(32, 64), (100, 16, 32), lambda model, x: model(x)[0]),
    "oneDNN": lambda: train(lambda: nn.Conv2d(3, 16, 3), (8, 3, 48, 48)),
    "LSTM": lambda: train(lambda: nn.LSTM(32, 64, 2), (40, 32, 32), lambda model, x: model(x)[0]),
    "small": many_small_tensors,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_peak_agrees_with_the_allocator(name):
    with st.simple_trace(memory=True, output="run.trace"):
        PROGRAMS[name]()
    found = account()
    assert found["peak_bytes"] == pytest.approx(allocators_peak(PROGRAMS[name]), rel=0.05)
    assert sum(share["bytes"] for share in found["alive_at_peak"]) == found["peak_bytes"]
    assert found["growth"] == []


class Wide(nn.Module):
    def forward(self, x):
        return x.repeat(4)  # widened


@pytest.mark.quick
def test_the_peak_names_its_op_and_what_was_alive_by_line_and_module():
    before = megabytes(3)
    with st.simple_trace(memory=True, output="run.trace"):
        before.sum(dtype=torch.uint8)
        megabytes(8)
        small = megabytes(2)
        wide = Wide()(small[1:].view(-1)[MB - 1 :])
        del wide
        small = torch.from_numpy(np.ones(50 * MB, dtype=np.uint8))
    found = account()
    assert (found["device"], found["peak_bytes"], found["borrowed_bytes"]) == ("cpu", 11 * MB, 0)
    assert (found["peak_at"]["line"], found["peak_at"]["file"]) == (
        line_of("# made", __file__),
        __file__,
    )
    with st.simple_trace(memory=True, output="run.trace"):  # it knows what the first block saw
        Wide()(before)
    found = account()
    assert found["borrowed_bytes"] == 50 * MB
    assert [
        (share["line"], share["module"], share["bytes"] // MB) for share in found["alive_at_peak"]
    ] == [
        (line_of("# widened", __file__), "Wide", 12),
        (None, None, 3),
    ]
    assert "The peak on cpu is 15.0 MB, at aten::repeat (" in command("memory", "run.trace").stdout


def test_a_storage_that_is_resized_with_no_op_is_followed():
    with st.simple_trace(memory=True, output="run.trace"):
        shard = megabytes(4)
        shard.untyped_storage().resize_(0)
        megabytes(5)
    assert account()["peak_bytes"] == 5 * MB


def test_no_tensor_lives_longer():
    with st.simple_trace(check=True, memory=True, output="run.trace"):
        model = nn.Linear(4, 4).bfloat16()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            result = model(torch.ones(4, dtype=torch.bfloat16))
            result.sum().backward()
            optimizer.step()
        references = [
            weakref.ref(one.untyped_storage()) for one in (result, model.weight, model.weight.grad)
        ]
        del model, optimizer, result
        assert [reference() for reference in references] == [None] * 3


def leak(steps, every=1):
    model, kept = nn.Linear(256, 256), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(steps):
        hidden = functional.relu(model(torch.randn(64, 256)))  # leaked
        optimizer.zero_grad()
        hidden.mean().backward()
        optimizer.step()
        if step % every == 0:
            kept.append(hidden.detach())


@pytest.mark.parametrize(
    ("steps", "every", "keep"), [(5, 1, None), (60, 4, None), (600, 1, "256KB")]
)
def test_growth_is_given_by_line_for_each_step(steps, every, keep):
    with st.simple_trace(memory=True, output="run.trace", keep=keep):
        leak(steps, every)
    found = account()
    [growth] = found["growth"]
    assert growth["line"] == line_of("# leaked", __file__)
    assert growth["bytes_per_step"] == pytest.approx(64 * 256 * 4 / every, rel=0.1)
    if keep:
        assert found["peak_bytes"] == pytest.approx(steps * 64 * 256 * 4, rel=0.05)
        assert "keep=256KB dropped" in command("memory", "run.trace").stdout
    assert [one["rule"] for one in findings("run.trace")] == ["leak"] * (steps > 10)


def test_it_says_what_was_alive_when_an_allocation_failed():
    with st.simple_trace(memory=True, output="run.trace"):
        megabytes(9)
        kept = megabytes(2)
        with pytest.raises(RuntimeError, match="allocate"):
            kept.repeat(1 << 30)  # too much
    failure = account()["out_of_memory"]
    assert (failure["at"]["line"], failure["bytes"]) == (line_of("# too much", __file__), 2 * MB)
    assert [share["line"] for share in failure["alive"]] == [line_of("# made", __file__)]
    assert "ran out of memory" in command("memory", "run.trace").stdout


def test_a_killed_program_leaves_its_account():
    script = """
        import os, signal, torch
        kept = [torch.ones(1 << 18) for _ in range(7)]
        os.kill(os.getpid(), signal.SIGKILL)
    """
    assert (
        python(script, trace="memory,output=run.trace", check=False, warm="torch").returncode
        == -signal.SIGKILL
    )
    [share] = account()["alive_at_peak"]
    assert (Path(share["file"]).name, share["line"], share["bytes"]) == ("script.py", 3, 7 * MB)


def test_without_a_recording_the_report_comes_at_the_end():
    done = python("import torch; torch.ones(1 << 20); print('done')", trace="memory", warm="torch")
    assert done.stdout == "done\n"
    assert [line[:45] for line in messages(done)] == [
        "simple-trace: The peak on cpu is 4.0 MB, at a"
    ]


def test_a_recording_without_the_option_is_refused_with_the_remedy():
    with st.simple_trace(output="run.trace"):
        torch.ones(1)
    done = command("memory", "run.trace", check=False)
    assert done.returncode == 2 and "SIMPLE_TRACE=memory,output=run.trace" in done.stderr


def test_the_peak_is_right_when_old_tensors_are_freed_behind_many_newer_ones():
    with st.simple_trace(memory=True, output="run.trace"):
        old = [megabytes(1) for _ in range(6)]
        small = [torch.ones(1) for _ in range(20_000)]
        for i in range(len(old)):
            old[i] = megabytes(1)
    assert account()["peak_bytes"] == pytest.approx(7 * MB + 4 * len(small), rel=0.01)


@pytest.mark.parametrize("leaks", [False, True])
def test_a_large_buffer_leaks_only_if_it_grows(leaks):
    weight = torch.ones(512, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.01)
    buffer = collections.deque(maxlen=None if leaks else 20_000)

    def remember():
        buffer.append(torch.ones(512))  # remembered

    with st.simple_trace(memory=True, output="run.trace"):
        for _ in range(20_000):
            remember()
        for _ in range(100):
            remember()
            weight.sum().backward()
            optimizer.step()
    growth = [(one["line"], one["bytes_per_step"]) for one in account()["growth"]]
    assert growth == [(line_of("# remembered", __file__), 2048)] * leaks
    assert [one["rule"] for one in findings("run.trace")] == ["leak"] * leaks
