"""Shows every operator that a PyTorch program runs, nested, with shapes and norms if asked.

PYTEST_DONT_REWRITE
"""

from pathlib import Path as _Path

from torch_simple_trace import _native, _switches
from torch_simple_trace._errors import CheckError, NonFiniteError
from torch_simple_trace._origins import NanOrigin
from torch_simple_trace._recordings import CheckResult, Recording, load, table
from torch_simple_trace._switches import (
    disable_simple_trace,
    enable_simple_trace,
    no_trace,
    simple_trace,
    step,
    using_simple_trace,
)

# Add this to CMAKE_PREFIX_PATH for find_package(simple_trace).
cmake_prefix_path = str(_Path(_native.__file__).parent / "share" / "cmake")

__all__ = [
    "CheckError",
    "CheckResult",
    "NanOrigin",
    "NonFiniteError",
    "Recording",
    "cmake_prefix_path",
    "disable_simple_trace",
    "enable_simple_trace",
    "load",
    "no_trace",
    "simple_trace",
    "step",
    "table",
    "using_simple_trace",
]

# The switches are imported first, because importing torch runs our entry point, which needs them.
if _switches.meet_torch():
    from torch_simple_trace._checks.activations import Activations, capture
    from torch_simple_trace._checks.dead_relus import DeadReluReport, dead_relu_report
    from torch_simple_trace._checks.first_nan import find_first_nan
    from torch_simple_trace._checks.gradient_stats import GradStats, grad_stats
    from torch_simple_trace._checks.shapes import ShapeTrace, trace_shapes
    from torch_simple_trace._probes.debug_prints import install_debug_prints
    from torch_simple_trace._probes.logger import get_logger
    from torch_simple_trace._probes.statements import debug_grad_log, log_tensor, tap
    from torch_simple_trace._probes.statements import print as print  # `import *` must not get it

    __all__ += [
        "Activations",
        "DeadReluReport",
        "GradStats",
        "ShapeTrace",
        "capture",
        "dead_relu_report",
        "debug_grad_log",
        "find_first_nan",
        "get_logger",
        "grad_stats",
        "install_debug_prints",
        "log_tensor",
        "tap",
        "trace_shapes",
    ]
