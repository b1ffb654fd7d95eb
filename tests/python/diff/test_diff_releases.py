"""A recording with the hashes of format 2 is compared with a new one by its statistics."""

import runpy
import uuid

import pytest
import torch_simple_trace as st
from diffing import diff
from harness import PROGRAMS, ROOT

pytestmark = pytest.mark.quick
OLD = ROOT / "tests/fixtures/version2_hashes.trace"
NEW = ROOT / "tests/fixtures/version3.trace"


def against_old(*flags, norms=True, **changes):
    program = runpy.run_path(str(PROGRAMS / "same_in_every_release.py"))["run"]
    path = f"{uuid.uuid4().hex}.trace"
    with st.simple_trace(norms=norms, hashes=True, output=path):
        program(**changes)
    return diff(*flags, paths=(OLD, path))


def test_each_release_has_its_own_hashes_and_is_exact_with_itself():
    old, new = (
        [c["outputs"] for c in st.load(path) if c["op"] == "aten::tanh"] for path in (OLD, NEW)
    )
    assert old[0][0]["hash"] != new[0][0]["hash"] and old[0][0]["norm"] == new[0][0]["norm"]
    for path in OLD, NEW:
        found = diff(paths=(path, path))
        assert found["first_difference"] is None and found["incomplete"] is None


@pytest.mark.parametrize("norms", [True, False])
def test_the_same_run_agrees_and_the_report_says_how_far_that_goes(norms):
    found = against_old("--by=module", norms=norms)
    assert found["first_difference"] is None and found["incomplete"] is None
    assert "by their statistics" in found["not_checked"][0]["reason"] and found["modules"]


def test_a_small_change_is_found_at_its_op_and_rtol_still_works():
    assert against_old(scale=1.001)["first_difference"]["b"]["op"] == "aten::mul.Tensor"
    assert against_old("--rtol=0.01", scale=1.001)["first_difference"] is None
    assert against_old(token=40_100)["first_difference"]["b"]["op"] == "aten::lift_fresh"
