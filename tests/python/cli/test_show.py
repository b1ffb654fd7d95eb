"""`show --head`, `--around` and `--follow`."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import torch_simple_trace as st
from harness import command, eventually, findings, interpreter, parse
from torch import nn


@pytest.fixture
def late_nan():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(30)))
    with st.simple_trace(norms=True, output="run.trace"), torch.no_grad():
        for step in range(200):
            if step == 150:
                model[20].weight.fill_(3e38)
            model(torch.full((1, 2), 1.0)).add(9).sum().item() if step != 150 else model[20](
                torch.full((1, 2), 9.0)
            ).sum().item()
    return findings("run.trace")[0]["at"]


@pytest.mark.quick
@pytest.mark.parametrize("style", ["default", "tree"])
def test_head_gives_the_first_lines(late_nan, style):
    whole = command("show", "run.trace", "--format", style).stdout.splitlines()
    for count in 0, 7, 10**9:
        done = command("show", "run.trace", "--format", style, "--head", count)
        assert done.stdout.splitlines() == whole[:count] and done.stderr == ""


def test_around_gives_whole_calls_on_both_sides_of_a_nested_one(late_nan):
    calls = parse(command("show", "run.trace", "--around", late_nan["index"]).stdout, filtered=True)
    [at] = [call for call in calls if call.index == late_nan["index"]]
    top_level = [call for call in calls if call.depth == 0]
    assert at.depth > 0 and len(top_level) == 19 and top_level[12] is at.parent


def test_around_in_a_tree_marks_the_call_and_folds_nothing(late_nan):
    tree = command("show", "run.trace", "--format=tree", f"--around=#{late_nan['index']}").stdout
    [marked] = [line for line in tree.splitlines() if line.endswith("<-- here")]
    assert "aten::addmm" in marked and f"%{late_nan['outputs'][0]['id']} f32[1,2] +inf=2" in marked
    assert len(re.findall(r"  #\d+", tree)) == 20 and "repeat" not in tree


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--around", "99999999"], "there is no call #99999999"),
        (["--around", "thread-7:3"], "there is no call #thread-7:3"),
        (["--around", "first"], "as a report prints it"),
        (["--head", "3", "--tail", "3"], "excludes"),
        (["--head", "-3"], "--head"),
    ],
)
def test_bad_flags_are_refused(flags, message):
    with st.simple_trace(output="run.trace"):
        torch.ones(2)
    done = command("show", "run.trace", *flags, check=False)
    assert done.returncode == 2 and message in done.stderr and done.stdout == ""


@pytest.mark.parametrize("style", ["default", "tree"])
@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_follow_gives_each_call_once_as_it_comes_and_ends_with_the_program(style, ending):
    program = """
        import sys, torch
        library = torch.library.Library("test", "DEF")
        library.define("wait(Tensor x) -> Tensor")
        library.impl("wait", lambda x: x.cos() * len(sys.stdin.readline()), "CPU")
        x = torch.ones(2)
        for op in torch.exp, torch.tanh:
            for _ in range(40_000):
                x = x.sin()
            x = torch.ops.test.wait(op(x))
        """
    Path("script.py").write_text(textwrap.dedent(program))
    environment = os.environ | {"SIMPLE_TRACE": "output=run.trace"}
    words = [interpreter(None), "script.py"]
    show = ["show", "run.trace", "--format", style]
    followed = Path("followed.txt")
    with (
        subprocess.Popen(words, stdin=subprocess.PIPE, env=environment) as job,
        followed.open("w") as out,
    ):
        eventually(bool, lambda: "test::wait" in command(*show, check=False).stdout)
        follower = subprocess.Popen(
            [Path(sys.prefix) / "bin/simple-trace", *show, "--follow"], stdout=out
        )
        eventually(lambda text: "aten::exp" in text, followed.read_text)
        assert "aten::tanh" not in followed.read_text()
        job.stdin.write(b"\n")
        job.stdin.flush()
        eventually(
            bool, lambda: command(*show).stdout.count("test::wait") > (style == "default") + 1
        )
        job.kill() if ending == "kill" else job.stdin.close()
    assert follower.wait(timeout=60) == 0
    # A live tree also sums up a long loop while it lasts.
    seen, whole = (
        re.sub(r" *\.\.\. .*\n", "", text) for text in (followed.read_text(), command(*show).stdout)
    )
    assert seen == whole
