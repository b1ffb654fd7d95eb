"""Tracing in a real IPython kernel."""

import re
import sys

import pytest
from harness import findings
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec

MODEL = """
import traceback, torch, torch_simple_trace as st
from torch.utils.checkpoint import checkpoint

class Root(torch.nn.Module):
    shift = 0
    width = 4

    def forward(self, x):
        x = x.reshape(-1, self.width)
        return (x.abs() + 1 - self.shift).sqrt()

model = torch.nn.Sequential(torch.nn.Linear(4, 4), Root())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

def train(steps):
    for _ in range(steps):
        try:
            with torch.autocast("cpu"):
                loss = checkpoint(model, torch.ones(2, 4), use_reentrant=False).sum()
        except RuntimeError as error:
            # In torch 2.10, a checkpoint that raised keeps its hooks while its frame lives.
            traceback.clear_frames(error.__traceback__)
            raise
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""


@pytest.fixture
def cell(tmp_path):
    """Runs code in a new kernel, and returns what its cell shows."""
    manager = KernelManager(transport="ipc", ip=str(tmp_path / "k"))
    manager._kernel_spec = KernelSpec(
        argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    )
    manager.start_kernel()
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(timeout=60)

    def run(code):
        sent = []
        client.execute_interactive(code, output_hook=lambda one: sent.append(one["content"]))
        return "".join(
            one.get("text") or one.get("evalue") or one.get("data", {}).get("text/html", "")
            for one in sent
            if "code" not in one
        )

    yield run
    client.stop_channels()
    manager.shutdown_kernel()


def test_the_trace_and_the_reports_appear_in_their_cells(cell):
    assert cell(MODEL) == ""
    shown = cell("with st.simple_trace(depth=1):\n    torch.ones(2)")
    assert re.findall(r"(Call into|Step out of) OP: aten::ones", shown) == [
        "Call into",
        "Step out of",
    ]

    assert cell("st.enable_simple_trace(check=True, output='run.trace'); train(2)") == ""
    shown = cell("Root.width = 3; train(1)")
    assert "shape '[-1, 3]' is invalid" in shown and "x = x.reshape(-1, self.width)" in shown
    assert "step 2, forward\n  module   Sequential.1\n" in shown

    for _ in range(7):  # more often than a script would report
        shown = cell("Root.width, Root.shift = 4, 100; print(model(torch.ones(4)).sum().item())")
        assert shown.count("NaN was made by aten::sqrt") == 1
        assert "step 2, forward\n  module   Sequential.1\n" in shown
        assert "return (x.abs() + 1 - self.shift).sqrt()" in shown
    assert cell("Root.shift = 0; train(1); st.disable_simple_trace()") == ""

    nan, error = findings("run.trace")
    assert (nan["at"]["line"], error["at"]["line"]) == (10, 9)
    assert "(x.abs() + 1 - self.shift).sqrt()" in nan["report"]


def test_a_block_gives_its_recording_and_a_cell_that_runs_again_starts_it_afresh(cell):
    assert cell(MODEL) == ""
    twice = """
for _ in range(2):
    with st.simple_trace(norms=True, output="run.trace") as trace:
        torch.ones(2).neg().log().sum().item()
"""
    other = "with st.simple_trace(norms=True, output='./run.trace'): torch.zeros(1)"
    count = "print(len(trace.table().to_pandas().query('depth == 0')), trace.path.name)"
    for _ in range(3):
        assert cell(twice) == "" and cell(count) == "10 run.trace\n"
        assert cell(other) == "" and cell(count) == "11 run.trace\n"
    shown = cell("trace")
    assert shown.startswith("<iframe") and "NaN was made by aten::log" in shown
    assert cell("print(trace.check())").startswith("NaN was made by aten::log")
    assert "... the last op repeats 8" in cell(
        "with st.simple_trace(format='tree'): [torch.ones(1) for _ in range(9)]"
    )
