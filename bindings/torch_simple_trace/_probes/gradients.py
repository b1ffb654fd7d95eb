"""Hooks that deliver a tensor's gradient once, and leave nothing behind on a parameter."""

from collections.abc import Callable, Hashable

import torch
from torch.utils.weak import WeakTensorKeyDictionary
from torch_simple_trace._torch_internals import probing

# A receiver is called with the gradient, and with whether that gradient may be partial.
Receiver = Callable[[torch.Tensor | None, bool], None]

_waiting_leaves = WeakTensorKeyDictionary()


def watch(tensor: torch.Tensor, key: Hashable, receive: Receiver, partial: bool = False) -> None:
    """Passes the tensor's next gradient to `receive`. A leaf keeps one receiver for each key."""
    if probing.is_compiled_output(tensor):
        return _watch_compiled_output(tensor, receive)
    if not tensor.is_leaf:
        return watch_in_graph(tensor, receive, partial)
    if tensor not in _waiting_leaves:
        _waiting_leaves[tensor] = _LeafHook()
    _waiting_leaves[tensor].add(tensor, key, lambda gradient: receive(gradient, partial))


def watch_in_graph(tensor: torch.Tensor, receive: Receiver, partial: bool) -> None:
    base = probing.base_of(tensor)
    if base is None or base.is_leaf or probing.local_part(tensor) is not tensor:
        tensor.register_hook(lambda gradient: receive(gradient, partial))
        return
    # If a view is modified in place, autograd bypasses the view's hook. Its gradient must then be
    # taken from the gradient of its base.
    counter, version = tensor.detach(), probing.version_of(tensor)
    geometry = tensor.shape, tensor.stride(), tensor.storage_offset() - base.storage_offset()
    base_strides = base.stride()

    def from_view(gradient: torch.Tensor | None) -> None:
        if probing.version_of(counter) == version:
            receive(gradient, partial)

    def from_base(gradient: torch.Tensor | None) -> None:
        if probing.version_of(counter) != version and gradient is not None:
            like_base = gradient.new_empty_strided(gradient.shape, base_strides).copy_(gradient)
            receive(like_base.as_strided(*geometry), partial)

    tensor.register_hook(from_view)
    base.register_hook(from_base)


def _watch_compiled_output(tensor: torch.Tensor, receive: Receiver) -> None:
    """Watches an output of a compiled graph, whose gradient may be partial.

    If the graph computed another output from this one, that part of the gradient flows inside the
    graph, where no hook can see it.
    """
    position = tensor.output_nr

    def from_node(gradients: tuple[torch.Tensor | None, ...]) -> None:
        others = gradients[:position] + gradients[position + 1 :]
        receive(gradients[position], any(other is not None for other in others))

    if tensor.grad_fn is not None:
        tensor.grad_fn.register_prehook(from_node)


class _LeafHook:
    """A hook that stays registered on a leaf only while some receiver is waiting for a gradient."""

    def __init__(self) -> None:
        self._receivers: dict[Hashable, Callable[[torch.Tensor | None], None]] = {}

    def add(
        self, leaf: torch.Tensor, key: Hashable, receive: Callable[[torch.Tensor | None], None]
    ) -> None:
        if not self._receivers:
            self._handle = leaf.register_hook(self._deliver)
        self._receivers[key] = receive

    def _deliver(self, gradient: torch.Tensor | None) -> None:
        self._handle.remove()
        receivers, self._receivers = self._receivers, {}
        for receive in receivers.values():
            receive(gradient)
