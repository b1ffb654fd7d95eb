"""The modes to time: the tracer's own, and the other tools that a user might pick instead."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
import torch_simple_trace as st
from torch.utils._debug_mode import DebugMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# A mode is given a scratch folder for its output, and is active inside the context that it returns.
Mode = Callable[[Path], AbstractContextManager[object]]


class PythonNorms(TorchDispatchMode):
    """Takes the L2 norm of each floating result and tests the result for NaN. It prints nothing."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.numel():
                torch.linalg.vector_norm(leaf).item()
                torch.isnan(leaf).any().item()
        return result


@contextlib.contextmanager
def switched_off(folder: Path) -> Iterator[None]:
    with st.simple_trace(output=os.devnull):
        torch.ones(1)
    yield


def profiled(**options: Any) -> Mode:
    @contextlib.contextmanager
    def mode(folder: Path) -> Iterator[None]:
        with torch.profiler.profile(**options) as profile:
            yield
        profile.export_chrome_trace(str(folder / "profile.json"))

    return mode


def traced(name: str, **options: Any) -> Mode:
    return lambda folder: st.simple_trace(output=folder / name, **options)


def peer(make: Callable[[], Any]) -> Mode:
    return lambda folder: make()


MODES: dict[str, Mode] = {
    "untraced": peer(contextlib.nullcontext),
    "off, after an enable": switched_off,
    "outside steps=": traced("later.trace", steps="1000000-"),
    "a rank left out": traced("other.trace", rank=1),
    "recording": traced("run.trace"),
    "recording, norms": traced("norms.trace", norms=True),
    "recording, norms,hashes": traced("hashes.trace", norms=True, hashes=True),
    "recording, rows": traced("rows.trace", rows=True),
    "recording, memory": traced("memory.trace", memory=True),
    "recording, check": traced("check.trace", check=True),
    "nan": peer(functools.partial(st.simple_trace, nan=True)),
    "check": peer(functools.partial(st.simple_trace, check=True)),
    "dump": lambda folder: st.simple_trace(dump=folder / "dumps"),
    "text to a file": traced("plain.txt"),
    "text to a file, norms": traced("norms.txt", norms=True),
    "tree to a file": traced("tree.txt", format="tree"),
    "torch.profiler": profiled(),
    "torch.profiler, shapes": profiled(record_shapes=True),
    "torch.profiler, shapes, stacks": profiled(record_shapes=True, with_stack=True),
    "Python mode, norms": peer(PythonNorms),
    "DebugMode": peer(DebugMode),
    "anomaly mode": peer(functools.partial(torch.autograd.set_detect_anomaly, True)),
}


def applies(mode: str, workload: str) -> bool:
    """The other tools see only the thread that starts them, and some disable compilation."""
    is_peer = mode.startswith(("torch.profiler", "Python", "DebugMode", "anomaly"))
    if "thread" in workload:
        return not is_peer
    return workload != "compiled" or not mode.startswith(("Python", "DebugMode"))
