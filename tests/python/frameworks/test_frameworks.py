"""`check` inside the frameworks that people train and sample with."""

from pathlib import Path

import pytest
import torch_simple_trace as st
from harness import findings, line_of, long_limit, messages, python_file, torchrun

pytestmark = long_limit

PROGRAMS = Path(__file__).parent / "programs"
PLANTED_IN = {
    "trainer": "GPT2LMHeadModel.transformer.h.3.mlp.act",
    "lightning": "Lit.encoder.2",
    "accelerate": "GPT2LMHeadModel.transformer.h.1.mlp.act",
    "generate": "GPT2LMHeadModel.transformer.h.3.mlp.act",
}
IN_CI = {"trainer": "plain", "lightning": "lean", "accelerate": "shape", "generate": "nan"}


def cases(*variants):
    return [
        pytest.param(name, variant, marks=[pytest.mark.sweep] * (IN_CI[name] != variant))
        for name in PLANTED_IN
        for variant in variants
    ]


def run(name, variant, **options):
    start = torchrun if name == "accelerate" else python_file
    script = PROGRAMS / f"with_{name}.py"
    return start(script, variant, trace="check,output=run.trace", warm="frameworks", **options)


@pytest.mark.parametrize(("name", "variant"), cases("plain", "lean"))
def test_a_healthy_run_has_no_finding_and_the_frameworks_own_steps(name, variant):
    assert messages(run(name, variant)) == []
    assert findings(".") == []
    calls = [call for call in st.load(".") if call["op"] == "aten::linspace"]
    assert {call["module"] for call in calls} == {PLANTED_IN[name]}
    assert [call["step"] for call in calls] == [call["inputs"][0] for call in calls]
    assert calls[-1]["step"] >= 3
    recomputes = variant == "lean" and name != "generate"
    assert any(call["phase"] == "recompute" for call in calls) == recomputes


@pytest.mark.parametrize(("name", "variant"), cases("nan", "shape"))
def test_a_planted_fault_is_named_by_line_module_and_step(name, variant):
    live = run(name, variant, check=False).stderr
    first = findings(".")[0]
    line = line_of(
        "# the NaN" if variant == "nan" else "# the shape error", PROGRAMS / "planting.py"
    )
    assert (first["rule"], first["certain"]) == ("nan" if variant == "nan" else "error", True)
    at = first["at"]
    assert (Path(at["file"]).name, at["line"]) == ("planting.py", line)
    assert (at["module"], at["step"], at["phase"]) == (PLANTED_IN[name], 2, "forward")
    assert at["rank"] == (1 if name == "accelerate" else None)
    assert (
        f"step 2, forward\n  module   {PLANTED_IN[name]}\n  line     {at['file']}:{line}\n" in live
    )
