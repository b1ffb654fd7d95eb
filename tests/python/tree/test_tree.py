"""`format=tree`, live and from a recording."""

import contextlib
import os
import pty
import re
import subprocess
import threading
from pathlib import Path

import pytest
import torch
import torch_simple_trace as st
from harness import CPP_BUILD, command, python, python_with_late_device
from torch import nn
from torch.utils.checkpoint import checkpoint


def tree_of(work, *flags, **options):
    """The lines of its recording's tree, without the indexes and source lines at their ends."""
    with st.simple_trace(output=f"{len(list(Path().iterdir()))}.trace", **options) as trace:
        work()
    done = command("show", trace.path, "--format", "tree", *flags)
    assert done.stderr == "" and max(map(len, done.stdout.splitlines())) <= 160
    return re.sub(r"  #\d+( \S+)?$", "", done.stdout, flags=re.MULTILINE)


class Block(nn.Module):
    def __init__(self, hidden=8, slope=0.1):
        super().__init__()
        self.up, self.down = nn.Linear(4, hidden), nn.Linear(hidden, 4)
        self.slope = slope

    def forward(self, x):
        return x + self.down(nn.functional.leaky_relu(self.up(x), self.slope))


class Net(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.layers = nn.ModuleList(blocks)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def training(model, steps, batch=lambda step: torch.ones(2, 4)):
    optimizer = torch.optim.Adam(model.parameters())

    def train():
        for step in range(steps):
            model(batch(step)).sum().backward()
            optimizer.step()
            model.zero_grad()

    return train


@pytest.mark.quick
def test_an_op_has_one_line_and_layers_fold_with_their_count():
    model = Net(Block() for _ in range(6))
    assert re.sub(r"%\d+", "%", tree_of(lambda: model(torch.ones(2, 4)))) == (
        """\
step 0
  forward
    aten::ones(size=[2, 4]) -> % f32[2,4]
    Net
      Net.layers.0
        up: aten::linear(% f32[2,4], Net.layers.0.up.weight f32[8,4], Net.layers.0.up.bias f32[8]) -> % f32[2,8]
        aten::leaky_relu(% f32[2,8], negative_slope=0.1) -> % f32[2,8]
        down: aten::linear(% f32[2,8], down.weight f32[4,8], down.bias f32[4]) -> % f32[2,4]
        aten::add(% f32[2,4], % f32[2,4]) -> % f32[2,4]
      ... layers.0 repeats 5 more times (6 in all): layers.1 to layers.5 (% f32[2,4]) -> % f32[2,4]
"""  # noqa: E501
    )


def test_the_ids_are_those_of_the_json_whatever_is_filtered_out():
    model = Net(Block() for _ in range(6))
    tree = tree_of(lambda: model(torch.ones(2, 4)), "--module", "layers.4", "--op", "leaky_relu")
    [call] = [c for c in st.load("0.trace") if c["op"] == "aten::leaky_relu" and "4" in c["module"]]
    [before], [after] = call["inputs"][:1], call["outputs"]
    assert re.findall(r"%(\d+)", tree) == [str(before["id"]), str(after["id"])]


def test_its_length_depends_on_neither_the_layers_nor_the_steps():
    small, large = (
        tree_of(training(Net(Block() for _ in range(layers)), steps))
        for layers, steps in [(6, 6), (50, 60)]
    )
    assert small.count("\n") == large.count("\n") < 110 and "profiler" not in large
    assert (
        "... step 1 repeats 58 more times (59 in all): step 2 to step 59, with other num" in large
    )
    assert re.search(
        r"ops repeat 199 more times \(200 in all\): .*, with \[8\], \[4,8\], \[4\], \[8,4\]", large
    )


def with_nan():
    block = Block()
    block.down.bias.data[1] = float("nan")
    return block


class Caught(Block):
    def forward(self, x):
        with contextlib.suppress(RuntimeError):
            x.view(3)
        return super().forward(x)


@pytest.mark.parametrize(
    ("odd_one", "shown"),
    [
        (lambda: Block(hidden=9), "f32[2,9]"),
        (lambda: Block(slope=0.25), "negative_slope=0.25"),
        (with_nan, "nan=2"),
        (Caught, "raised: shape '[3]' is invalid"),
    ],
)
def test_a_layer_that_differs_is_never_folded_away(odd_one, shown):
    model = Net(odd_one() if number == 7 else Block() for number in range(12))
    tree = tree_of(lambda: model(torch.ones(2, 4)), norms=True)
    assert (
        "layers.1 to layers.6" in tree
        and shown in tree.split("Net.layers.7\n")[1].split("layers.8")[0]
    )
    assert shown not in tree.split("Net.layers.7\n")[0]


def test_a_step_that_differs_is_never_folded_away():
    def batch(step):
        return torch.full((3 if step == 10 else 2, 4), float("nan") if step == 20 else 1.0)

    tree = tree_of(training(Net([Block()]), 30, batch), norms=True)
    steps = re.findall(r"^step (\d+)$", tree, re.MULTILINE)
    assert steps == ["0", "1", "10", "20", "21", "22"] and "f32[3,8]" in tree
    assert "step 2 to step 9" in tree and re.search(r"step 23 to step 29 \[NaN\]", tree)


def test_a_loop_lists_the_shapes_and_numbers_that_vary_and_stops_at_a_nan():
    def work():
        x = torch.ones(50, 2)
        for t in range(50):
            (x[t] * (float("nan") if t == 40 else 2.0)).repeat(7 if t == 30 else 1)

    tree = tree_of(work, norms=True)
    assert "the last 3 ops repeat 39 more times (40 in all)" in tree
    assert "[14]" in tree and "aten::select index=1..39" in tree and "nan=2" in tree


@pytest.mark.parametrize("foreach", [False, True])
def test_one_bad_gradient_shows_among_hundreds(foreach):
    model = Net(Block() for _ in range(40))
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    model.layers[31].up.bias.grad[0] = float("nan")
    optimizer = torch.optim.SGD(model.parameters(), foreach=foreach)

    def work():
        model(torch.ones(4))
        optimizer.step()

    tree = tree_of(work, "--phase", "optimizer", norms=True)
    assert re.search(r"layers\.31\.up\.bias.*nan=1", tree, re.DOTALL) and tree.count("\n") < 12


def test_a_cast_is_marked_only_where_a_precision_is_lost_or_gained():
    half, full = torch.ones(2).half(), torch.ones(2)
    tree = tree_of(lambda: (torch.broadcast_tensors(half, full), full + half, full.long()))
    assert re.findall(r"(aten::\w+).* \[(\w+ to \w+)\]", tree) == [("aten::add", "f16 to f32")]


def test_nested_ops_casts_and_recomputation_show():
    model, x = Net(Block() for _ in range(5)), torch.ones(2, 4)

    def work():
        with torch.autocast("cpu"):
            y = x
            for layer in model.layers:
                y = checkpoint(layer, y, use_reentrant=False)
        y.sum().backward()

    tree = tree_of(work)
    assert (
        re.search(r"up: aten::linear.* bf16\[2,8\] \[f32 to bf16\]", tree) and "addmm" not in tree
    )
    assert "[recompute]" in tree and "raised" not in tree and tree.count("backward\n") == 1
    assert re.search(r"\n( +)up: aten::linear.*\n\1  aten::to\(", tree_of(work, "--depth", 2))
    assert "up: aten::addmm" in tree_of(work, "--op", "addmm")


@pytest.mark.quick
def test_the_live_tree_is_that_of_the_recording_and_may_be_written_again():
    program = """
        import torch
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(9)))
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(6):
            model(torch.ones(2) * (1e39 if step == 4 else 1.0)).sum().backward()
            optimizer.step()
        """
    python(program, trace="norms,output=run.trace", warm="compiler")
    for _ in range(2):
        assert (
            python(program, trace="norms,format=tree,output=tree.txt", warm="compiler").stderr == ""
        )
    recorded = command("show", "run.trace", "--format=tree", "--norms").stdout
    assert Path("tree.txt").read_text() == recorded == Path("tree.txt.old").read_text()


def test_notes_that_look_like_a_tree_are_not_taken_for_one():
    Path("notes.txt").write_text("step 1\n  buy milk\n")
    with pytest.raises(ValueError, match="something other than a trace"):
        st.enable_simple_trace(format="tree", output="notes.txt")


def test_what_is_new_is_printed_at_once_and_the_rest_even_after_an_exception():
    done = python(
        """
        import sys, torch
        x = torch.ones(3)
        print("between", file=sys.stderr)
        for _ in range(9):
            x = x.sin()
        raise KeyError
        """,
        trace="format=tree,output=stderr",
        check=False,
        warm="torch",
    )
    assert re.search("aten::ones.*between.*aten::sin.*8 more times", done.stderr, re.DOTALL)


def test_threads_have_trees_of_their_own_and_text_stays_text():
    model = nn.Sequential()
    model.add_module("a\033[2J\nb" + "é" * 200, nn.Tanh())

    def work():
        thread = threading.Thread(target=lambda: model(torch.ones(1)))
        thread.start()
        thread.join()
        torch.zeros(1)

    tree = tree_of(work)
    assert "\033" not in tree and "aten::tanh" in tree
    assert re.search(r"^\[\S+\] +aten::ones", tree, re.M) and re.search(
        r"^ +aten::zeros", tree, re.M
    )


def test_a_device_is_named_where_it_changes_and_its_backward_pass_stays_in_the_step():
    done = python_with_late_device(
        """
        weight = torch.ones(2, requires_grad=True)
        with st.simple_trace(format="tree"):
            (weight.to("late") * 2).cpu().sum().backward()
        """
    )
    assert re.search(r"aten::to\(.*@cpu.*@late:0.*\n.*aten::mul\([^@]*\n", done.stdout)
    assert re.findall(r"^ {0,2}\S.*", done.stdout, re.M) == ["step 0", "  forward", "  backward"]


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_cpp_program_has_colour_on_a_terminal_unless_refused(no_color):
    reader, terminal = pty.openpty()
    environment = os.environ | {"SIMPLE_TRACE": "format=tree", "NO_COLOR": no_color}
    subprocess.run(
        [CPP_BUILD / "tests/cpp/unaware_program"], stdout=terminal, env=environment, check=True
    )
    text = os.read(reader, 4096)
    assert b"aten::" in text and (b"\033[" in text) == (not no_color)
