"""Shows every operator that a PyTorch program runs, nested, with shapes and norms if asked."""

from torch_simple_trace import _switches
from torch_simple_trace._errors import NonFiniteError
from torch_simple_trace._recordings import load
from torch_simple_trace._switches import (
    disable_simple_trace,
    enable_simple_trace,
    no_trace,
    simple_trace,
    step,
    using_simple_trace,
)

__all__ = [
    "NonFiniteError",
    "disable_simple_trace",
    "enable_simple_trace",
    "load",
    "no_trace",
    "simple_trace",
    "step",
    "using_simple_trace",
]

# Last, because importing torch may come back into this package through the entry point.
_switches.meet_torch()
