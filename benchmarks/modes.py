"""The ways of watching a workload: ours, and the tools that a user might pick instead."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
import torch_simple_trace as st
from torch.utils._debug_mode import DebugMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Takes a scratch folder.
Mode = Callable[[Path], AbstractContextManager[object]]


class PythonNorms(TorchDispatchMode):
    """Computes the L2 norm of each floating result, and prints nothing."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.numel():
                torch.linalg.vector_norm(leaf).item()
        return result


@contextlib.contextmanager
def switched_off(folder: Path) -> Iterator[None]:
    with st.simple_trace(output=folder / "off.txt"):
        torch.ones(1)
    yield


@contextlib.contextmanager
def profiled_to_a_file(folder: Path) -> Iterator[None]:
    with torch.profiler.profile(record_shapes=True) as profile:
        yield
    profile.export_chrome_trace(str(folder / "profile.json"))


def traced(name: str, **options: Any) -> Mode:
    return lambda folder: st.simple_trace(output=folder / name, **options)


def peer(make: Callable[[], Any]) -> Mode:
    return lambda folder: make()


MODES: dict[str, Mode] = {
    "untraced": peer(contextlib.nullcontext),
    "off, after an enable": switched_off,
    "text to a file": traced("plain.txt"),
    "text to a file, norms": traced("norms.txt", norms=True),
    "recording": traced("run.trace"),
    "recording, norms": traced("norms.trace", norms=True),
    "nan": peer(functools.partial(st.simple_trace, nan=True)),
    "anomaly mode": peer(functools.partial(torch.autograd.set_detect_anomaly, True)),
    "torch.profiler, shapes": peer(functools.partial(torch.profiler.profile, record_shapes=True)),
    "torch.profiler, shapes, to a file": profiled_to_a_file,
    "Python mode, norms": peer(PythonNorms),
    "DebugMode": peer(DebugMode),
}
