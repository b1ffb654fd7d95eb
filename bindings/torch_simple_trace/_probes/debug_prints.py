"""`log_tensor` on the output of every module."""

import functools

import torch
from torch_simple_trace import _modules
from torch_simple_trace._probes.probe import Ranks
from torch_simple_trace._probes.statements import log_tensor


def install_debug_prints(model: torch.nn.Module, *, rank: Ranks = None) -> _modules.Hooks:
    """Log each module's output and its gradient under its path, until the result's `remove()`."""
    return _modules.Hooks(_modules.by_path(model), functools.partial(_log_outputs, rank))


def _log_outputs(rank: Ranks, path: str, output: object) -> None:
    found = _modules.tensors_in(output)
    # torch.compile runs the outermost module's hooks outside the graph. The gradient from a loss to
    # the logits that are returned with it flows inside the graph, so a hook here would miss it. The
    # layer that made the logits has already logged their gradient.
    returns_loss = "." not in path and any(tensor.dim() == 0 for _, tensor in found)
    for place, tensor in found:
        shown = tensor.detach() if returns_loss and tensor.dim() > 0 else tensor
        log_tensor(shown, path + place if len(found) > 1 else path, rank=rank)
