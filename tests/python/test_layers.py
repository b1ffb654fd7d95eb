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
        ("event/call.h", '"report/json.h"', "does not come before"),
        ("event/call.h", '"../report/json.h"', "does not come before"),
        ("rules/error/report.h", '"rules/nan/origin.h"', "does not come before"),
        ("rules/spike.cpp", '"rules/nan/origin.h"', "does not come before"),
        ("model/run.h", '"check/rule.h"', "does not come before"),
        ("session/session.h", '"check/rule.h"', "must know no rule"),
        ("session/steps.h", "<ATen/Tensor.h>", "only capture/"),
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
