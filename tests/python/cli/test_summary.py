"""Wall time, the gaps between ops, and the summary's rows by line, phase and step."""

import re
import time

import pytest
import torch
import torch_simple_trace as st
from harness import command, line_of
from torch import nn
from torch.utils.data import DataLoader

pytestmark = pytest.mark.quick
DURATION = r"[\d.]+(?:us|ms|s)"


def seconds(text):
    number, unit = re.fullmatch(r"([\d.]+)(\w+)", text).groups()
    return float(number) * {"us": 1e-6, "ms": 1e-3, "s": 1}[unit]


def rows(*arguments):
    """By its name, each row's calls, the time in them, and the time between them."""
    table = command("summary", "run.trace", *arguments).stdout.split("\n\n")[0]
    found = re.findall(rf"^ *(\d+) +({DURATION}) +({DURATION})  (.*)$", table, re.MULTILINE)
    return {name: (int(calls), seconds(total), seconds(gaps)) for calls, total, gaps, name in found}


class Slow:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        time.sleep(0.5 if index == 2 else 0.1)
        return [float(index)]


@pytest.fixture
def elapsed():
    model = nn.Linear(1, 1).double()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    start = time.monotonic()
    with st.simple_trace(output="run.trace"):
        for [x] in DataLoader(Slow()):  # loading
            model(x).sum().backward()
            optimizer.step()
    return time.monotonic() - start


def test_a_slow_loader_shows_as_the_gaps_before_its_line(elapsed):
    text = command("summary", "run.trace").stdout
    wall, idle = map(
        seconds, re.search(rf"Wall time is ({DURATION}), of which ({DURATION})", text).groups()
    )
    assert 0.8 <= idle <= wall <= elapsed + 0.01
    total, longest, line = re.search(
        rf"follows them\n *({DURATION}) +({DURATION}) +\d+  (.*)", text
    ).groups()
    assert line == f"{__file__}:{line_of('# loading', __file__)}"
    assert seconds(total) >= 0.8 and seconds(longest) >= 0.5
    assert rows("--by", "line")[line][2] == seconds(total)


def test_rows_by_phase_and_step_add_up_to_the_calls(elapsed):
    calls = list(st.load("run.trace"))
    for by in "phase", "step":
        counts = {name: count for name, (count, _, _) in rows("--by", by.upper()).items()}
        assert counts == {
            str(name): sum(call[by] == name for call in calls)
            for name in {call[by] for call in calls}
        }
    assert list(rows("--by", "step")) == ["0", "1", "2", "3", "4"]


def test_steps_narrows_everything_and_keeps_the_wait_for_the_batch(elapsed):
    [(name, (_, _, between))] = rows("--by", "step", "--steps", "2").items()
    assert name == "2" and between >= 0.5
    text = command("summary", "run.trace", "--steps", "2-3").stdout
    assert "ops in steps 2-3" in text
    assert 0.6 <= seconds(re.search(rf"Wall time is ({DURATION})", text)[1]) <= elapsed - 0.19
    assert "matched nothing" in command("summary", "run.trace", "--steps", "9").stderr
    assert "steps" in command("summary", "run.trace", "--steps", "3-1", check=False).stderr


def test_a_recording_without_locations_or_times_says_so_or_leaves_them_out():
    with st.simple_trace(output="run.trace", where=False, timing=False):
        torch.ones(1) + 1
    assert "Wall time" not in command("summary", "run.trace").stdout
    done = command("summary", "run.trace", "--by", "line", check=False)
    assert done.returncode == 2 and "where=0" in done.stderr
