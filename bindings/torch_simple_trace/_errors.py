"""The exception of `nan=raise`."""

import functools


class NonFiniteError(FloatingPointError):
    """A NaN or Inf has done harm. The message is the report on its origin."""

    __module__ = "torch_simple_trace"


def _raise(report: list[int]) -> None:
    # The report arrives as bytes, because a path in it may not be valid UTF-8.
    raise NonFiniteError(bytes(byte % 256 for byte in report).decode(errors="backslashreplace"))


@functools.cache
def define_raising_op() -> object:
    """Defines the op that C++ calls to raise NonFiniteError. The cache keeps the op registered."""
    import torch

    library = torch.library.Library("simple_trace", "FRAGMENT")
    library.define("raise_non_finite(int[] report) -> ()")
    library.impl("raise_non_finite", _raise, "CompositeExplicitAutograd")
    return library
