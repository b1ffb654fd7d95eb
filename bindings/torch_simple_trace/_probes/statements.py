"""`print`, `log_tensor`, `debug_grad_log` and `tap`."""

import string
from collections.abc import Callable
from typing import Any

import torch
from torch_simple_trace._probes import firing
from torch_simple_trace._probes.probe import Probe, Ranks, norm_text
from torch_simple_trace._torch_internals import probing

Callback = Callable[[torch.Tensor], object]


def print(text: str, /, *values: object, rank: Ranks = None, **named: object) -> None:
    """Print `text.format(*values, **named)`, on all ranks or on those given."""
    if _accepts("st.print", "a format string first", isinstance(text, str), text):
        firing.fire(_Print, (rank, text), (values, named))


def log_tensor(tensor: torch.Tensor, tag: str, *, rank: Ranks = None) -> None:
    """Print the tensor's shape and norm now, and its gradient's norm in backward."""
    if _accepts("st.log_tensor", "a tensor", isinstance(tensor, torch.Tensor), tensor):
        firing.fire(_LogTensor, (rank, tag), (tensor,), [tensor])


def debug_grad_log(*tensors: torch.Tensor, rank: Ranks = None) -> None:
    """Print the norms of the tensors' gradients in backward, on one line."""
    for tensor in tensors:
        if not _accepts("st.debug_grad_log", "tensors", isinstance(tensor, torch.Tensor), tensor):
            return
    expected = tuple([tensor.requires_grad for tensor in tensors])
    firing.fire(_GradLog, (rank, expected), (), tensors)


def tap(
    tensor: torch.Tensor,
    forward: Callback | None = None,
    backward: Callback | None = None,
    *,
    rank: Ranks = None,
) -> None:
    """Call `forward` with the tensor, and `backward` with its gradient. Neither may modify it."""
    if not _accepts("st.tap", "a tensor", isinstance(tensor, torch.Tensor), tensor):
        return
    watched = [] if backward is None else [tensor]
    if torch.compiler.is_dynamo_compiling():
        firing.fire(_traced_tap, (rank, _find_callbacks()), (tensor,), watched)
    else:
        firing.fire(_Tap, (rank, forward, backward), (tensor,), watched)


def _accepts(probe: str, wanted: str, is_right: bool, given: object) -> bool:
    """Raises TypeError from a probe, because Dynamo would replace an exception that it traced."""
    if not is_right:
        firing.fire(_Refusal, (f"{probe} needs {wanted}, but got {type(given).__name__}",), ())
    return is_right


class _Refusal(Probe):
    def __init__(self, message: str) -> None:
        super().__init__(None)
        self._message = message

    def forward(self, *values: Any) -> None:
        raise TypeError(self._message)


class _Print(Probe):
    name = "st.print"

    def __init__(self, rank: Ranks, text: str) -> None:
        super().__init__(rank)
        self._text = text

    def forward(self, *values: Any) -> None:
        positional, named = values
        try:
            text = _StrictFormatter().vformat(self._text, positional, named)
        except (LookupError, ValueError, TypeError, AttributeError) as error:
            raise ValueError(
                f"st.print: the format {self._text!r} does not fit its "
                f"{len(positional) + len(named)} argument(s) ({error}): give one {{}} for each"
            ) from None
        self.say(text)


class _StrictFormatter(string.Formatter):
    def check_unused_args(self, used_args: Any, args: Any, kwargs: Any) -> None:
        if len(used_args) < len(args) + len(kwargs):
            raise ValueError("some are left over")


class _LogTensor(Probe):
    def __init__(self, rank: Ranks, tag: str) -> None:
        super().__init__(rank)
        self._tag = tag
        self.key = self.name = f"st.log_tensor({tag!r})"

    def forward(self, *values: Any) -> None:
        (tensor,) = values
        shape = "nested" if tensor.is_nested else tuple(tensor.shape)
        self.say(f"[{self._tag}][fwd] shape={shape}, norm={norm_text(tensor)}")

    def backward(self, position: int, gradient: torch.Tensor | None, partial: bool) -> None:
        self.say(f"[{self._tag}][bwd] grad_norm={norm_text(gradient)}{' (partial)' * partial}")


class _GradLog(Probe):
    name = "st.debug_grad_log"
    needs_gradients = True

    def __init__(self, rank: Ranks, expected: tuple[bool, ...]) -> None:
        super().__init__(rank)
        self.key = self.name, expected
        self._expected = expected
        # A compiled probe may have been called several times before one backward pass.
        self._lines: list[dict[int, str]] = []

    def backward(self, position: int, gradient: torch.Tensor | None, partial: bool) -> None:
        line = next((line for line in self._lines if position not in line), None)
        if line is None:
            self._lines.append(line := {})
            probing.after_backward(self._finish_lines)
        line[position] = norm_text(gradient) + " (partial)" * partial
        if len(self._lines[0]) >= sum(self._expected):
            self._say_oldest()

    def _finish_lines(self) -> None:
        """Prints the incomplete lines, which wait for tensors that the loss does not depend on."""
        while self._lines:
            self._say_oldest()
        self.pass_text_to_trace()

    def _say_oldest(self) -> None:
        line = self._lines.pop(0)
        norms = (f"t{n}_grad_norm={line.get(n)}" for n in range(len(self._expected)))
        self.say(f"[bwd] {' '.join(norms)}")


class _Tap(Probe):
    name = "st.tap"
    keeps_tensors = True

    def __init__(self, rank: Ranks, forward: Callback | None, backward: Callback | None) -> None:
        super().__init__(rank)
        given = [callback for callback in (forward, backward) if callback is not None]
        if not given or not all(map(callable, given)):
            raise TypeError("st.tap needs a function for forward=, backward= or both")
        self._forward, self._backward = forward, backward
        self.needs_gradients = backward is not None
        # A lambda is a new object at each call, but has the same code.
        self.key = getattr(backward, "__code__", None) or repr(backward)

    def forward(self, *values: Any) -> None:
        if self._forward is not None:
            self._forward(*values)

    def backward(self, position: int, gradient: torch.Tensor | None, partial: bool) -> None:
        if partial:
            firing.warn(f"{self.name} is handing on a gradient that may be partial")
        if self._backward is not None and gradient is not None:
            self._backward(gradient)


_traced_callbacks: list[tuple[Callback | None, Callback | None]] = []


def _find_callbacks() -> int:
    """Reads the callbacks from the frame of `tap` while Dynamo is tracing it.

    They are not passed as arguments, because Dynamo would then copy their closures.
    """
    try:
        _traced_callbacks.append(
            (probing.traced_local("forward"), probing.traced_local("backward"))
        )
    except LookupError:
        raise TypeError(
            "st.tap cannot call a function that closes over a value made in the compiled code: "
            "define that value outside it"
        ) from None
    return len(_traced_callbacks) - 1


def _traced_tap(rank: Ranks, callbacks: int) -> Probe:
    return _Tap(rank, *_traced_callbacks[callbacks])


probing.runs_while_dynamo_traces(_find_callbacks)
