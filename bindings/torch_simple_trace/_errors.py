"""The exceptions of `nan=raise` and `check=raise`."""

import json

from torch_simple_trace._origins import NanOrigin, origin_in


class CheckError(FloatingPointError):
    """`check=raise` or `nan=raise` has a certain finding. The message is its report."""

    __module__ = "torch_simple_trace"

    # Only a NonFiniteError has one, and not a copy that a DataLoader made from the message alone.
    origin: NanOrigin | None = None


class NonFiniteError(CheckError):
    """A NaN or Inf has done harm. The message is the report on its origin."""

    __module__ = "torch_simple_trace"


def _error_for(report: list[int], finding: str) -> CheckError:
    # The report arrives as bytes, because a path in it may not be valid UTF-8.
    text = bytes(byte % 256 for byte in report).decode(errors="backslashreplace")
    found = json.loads(finding)
    if "origin" not in found:
        return CheckError(text)
    error = NonFiniteError(text)
    error.origin = origin_in(found, text)
    return error


def raise_finding(report: list[int], finding: str) -> None:
    # With no variable for the error, it and the frames that it refers to form no cycle.
    raise _error_for(report, finding)
