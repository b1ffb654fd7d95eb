"""Opens the user's debugger for `stop=`, as if their own line had called `breakpoint()`."""

import os
import sys
import threading
from types import FrameType

from torch_simple_trace import _native
from torch_simple_trace._torch_internals import RUN_BACKWARD

# The loop jumps back to its own line, so a debugger that waits for the next line stops there too.
_BREAKPOINT = "for () in [()]: breakpoint()"

_raised: dict[int, BaseException] = {}  # by thread


def _frames_from(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _users_frame() -> FrameType:
    """A GPU's backward pass has a thread of its own, so the frame may be on another."""
    stacks = {thread: _frames_from(frame) for thread, frame in sys._current_frames().items()}
    in_backward = [s for s in stacks.values() if any(f.f_code.co_name == RUN_BACKWARD for f in s)]
    own, main = stacks[threading.get_ident()], stacks.get(threading.main_thread().ident or 0, [])

    def rank(frame: FrameType) -> int:
        return _native.owner_rank_of(os.fsencode(frame.f_code.co_filename))

    stack = next((s for s in [own, *in_backward, main] if any(map(rank, s))), own)
    return max(stack, key=rank)  # of equals, the first is the innermost


def _break_in_users_frame() -> None:
    """Debuggers stop in the frame that calls them, so this makes a copy of the user's."""
    frame = _users_frame()
    source = "\n" * ((frame.f_lineno or 1) - 1) + _BREAKPOINT
    code = compile(source, frame.f_code.co_filename, "exec").replace(co_name=frame.f_code.co_name)
    exec(code, frame.f_globals, frame.f_locals)


def open_debugger() -> bool:
    """An exception cannot leave from the middle of an op, so it waits for the next function."""
    dynamo = sys.modules.get("torch._dynamo")
    try:
        (dynamo.disable(_break_in_users_frame) if dynamo else _break_in_users_frame)()
    except BaseException as error:
        _raised[threading.get_ident()] = error
    return threading.get_ident() in _raised


def raise_from_debugger() -> None:
    raise _raised.pop(threading.get_ident())
