"""The lint step's check of the layers in csrc/ notices each kind of violation."""

import shutil
import sys
from pathlib import Path

import pytest
from harness import ROOT, run

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("file", "included", "complaint"),
    [
        ("event/call.h", '"format/json.h"', "does not come before"),
        ("event/call.h", '"../format/json.h"', "does not come before"),
        ("analysis/diff/graph.h", '"analysis/nan/origin.h"', "does not come before"),
        ("session/session.h", '"analysis/analysis.h"', "must know no analysis"),
        ("session/steps.h", "<ATen/Tensor.h>", "only dispatch/"),
        ("utils/common.h", "<vector>", "in no layer"),
    ],
)
def test_a_wrong_include_is_named(file, included, complaint):
    shutil.copytree(ROOT / "csrc", "csrc")
    source = Path("csrc", file)
    source.parent.mkdir(exist_ok=True)
    with source.open("a") as text:
        text.write(f"#include {included}\n")
    done = run(sys.executable, ROOT / "tools/check_layers.py", "csrc", check=False)
    assert done.returncode == 1 and complaint in done.stdout
