"""The base class of all probes, and the helpers that format their output."""

import sys
from collections.abc import Hashable
from typing import Any

import torch
from torch_simple_trace import _native

_MAX_LINES_IN_TRACE = 20

Ranks = int | tuple[int, ...] | list[int] | None


class Probe:
    """The base class. Its methods always get real tensors, and the ops they run are not traced."""

    # Probes with equal keys behave the same, so a parameter needs a hook for only one of them.
    key: Hashable = None
    name = "a probe"
    needs_gradients = False  # true if the probe has nothing to report without gradients
    keeps_tensors = False

    def __init__(self, rank: Ranks) -> None:
        self._ranks = (rank,) if isinstance(rank, int) else rank
        self.said: list[str] = []

    def forward(self, *values: Any) -> None:
        pass

    def backward(self, position: int, gradient: torch.Tensor | None, partial: bool) -> None:
        """Receives the gradient of the watched tensor whose index is `position`."""

    def is_for_this_rank(self) -> bool:
        return self._ranks is None or (rank() or 0) in self._ranks

    def say(self, text: str) -> None:
        # Use a single write, so that lines from different ranks are not mixed up.
        sys.stdout.write("".join(f"{rank_prefix()}{line}\n" for line in text.split("\n")))
        sys.stdout.flush()
        self.said.append(text)

    def pass_text_to_trace(self) -> None:
        while self.said:
            lines = self.said.pop(0).split("\n")
            if _native.enabled():
                lines[_MAX_LINES_IN_TRACE:] = ["..."] * (len(lines) > _MAX_LINES_IN_TRACE)
                name, extras = "simple_trace::printed", {"text": lines}
                note = _native.OutsideOp(name, "Python", _native.NOTE, [], extras, None)
                note.run((), tuple, (), None)


def rank() -> int | None:
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank() if distributed.get_world_size() > 1 else None
    return _native.rank() if _native.rank() >= 0 else None


def rank_prefix() -> str:
    return "" if rank() is None else f"[rank {rank()}] "


def wide_values(tensor: torch.Tensor) -> torch.Tensor:
    """The values in a dtype in which their norm does not overflow."""
    if tensor.is_nested:
        tensor = torch.cat([part.flatten() for part in tensor.unbind()])
    elif tensor.layout != torch.strided:
        tensor = tensor.to_sparse_coo().coalesce().values()
    elif tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.to(torch.float64 if tensor.is_cpu or tensor.is_cuda else torch.float32)


def norm_text(tensor: torch.Tensor | None) -> str:
    if tensor is None or tensor.is_meta:
        return "None"
    return f"{torch.linalg.vector_norm(wide_values(tensor)).item():.4f}"
