"""Tells the tracer about the exception that ends a program, as opposed to those that it catches."""

import dataclasses
import re
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from torch_simple_trace import _native
from torch_simple_trace._torch_internals import ddp

_MOST_BYTES = 1000  # a recording holds 1024
_MOST_CAUSES = 8
_QUOTED_FRAME = re.compile(r'^ *File "(.+)", line (\d{1,9})\b', re.MULTILINE)


def note(error: BaseException, reach: _native.Reach, guard: int = 0) -> None:
    """With the number of a guard, it has ended only that guard's block."""
    if not _native.traces_any_thread():
        return
    causes = "\n".join(_text_of(cause).partition("\n")[0] for cause in _causes_of(error))
    text = _text_of(error).encode(errors="backslashreplace").decode()
    quoted = [(file, int(line)) for file, line in _QUOTED_FRAME.findall(text)]
    kind = type(error).__name__
    unused = ddp.unused_parameters(error, text)
    _native.note_exception(
        reach,
        kind,
        _shortened(text),
        _shortened(causes),
        error.__traceback__,
        quoted,
        unused,
        guard,
    )


def _text_of(error: BaseException) -> str:
    try:
        return str(error).strip()
    except Exception:
        return ""


def _shortened(text: str) -> str:
    """Keeps the end too, which is where a worker's forwarded traceback has its message."""
    encoded = text.encode(errors="backslashreplace")
    if len(encoded) > _MOST_BYTES:
        encoded = encoded[: _MOST_BYTES // 2] + b"\n...\n" + encoded[-_MOST_BYTES // 2 :]
    return encoded.decode(errors="ignore")


def _causes_of(error: BaseException) -> Iterator[BaseException]:
    cause: BaseException | None = error
    for _ in range(_MOST_CAUSES):
        if cause is not None and (cause := cause.__cause__) is not None:
            yield cause


@dataclasses.dataclass
class _Exit:
    """A call of sys.exit() from the handler of an exception."""

    outermost: FrameType
    instruction: int  # at which that frame was

    def was_obeyed(self) -> bool:
        """If something had caught SystemExit, the outermost frame would have moved on."""
        return self.outermost.f_lasti == self.instruction


_last_exit: _Exit | None = None


def note_uncaught() -> None:
    """Python sets `sys.last_value` whatever `sys.excepthook` is, so that hook is left alone."""
    error = getattr(sys, "last_value", None)
    traceback = getattr(error, "__traceback__", None)
    # pytest, IPython and the interactive prompt set it too, for exceptions that they survive.
    reached_the_top = traceback is not None and traceback.tb_frame.f_back is None
    if isinstance(error, BaseException) and reached_the_top and not hasattr(sys, "ps1"):
        note(error, _native.Reach.PROCESS)
    elif _last_exit is not None and _last_exit.was_obeyed():
        _native.confirm_exit()


def _is_failure(status: object) -> bool:
    return status != 0 if isinstance(status, int) else status is not None


def before_exit(status: object = None, /) -> None:
    """Launchers such as Hydra catch an exception, print it, and call sys.exit(1)."""
    global _last_exit
    _last_exit = None
    error = sys.exc_info()[1]
    ends_process = threading.current_thread() is threading.main_thread()
    if _is_failure(status) and isinstance(error, Exception) and ends_process:
        note(error, _native.Reach.EXIT)
        frame = sys._getframe()
        while frame.f_back is not None:
            frame = frame.f_back
        _last_exit = _Exit(frame, frame.f_lasti) if _native.traces_any_thread() else None


def run_child(run: Callable[[], None]) -> None:
    """A child of `multiprocessing` catches its own fatal exception, so as to print it."""
    try:
        run()
    except Exception as error:
        note(error, _native.Reach.PROCESS)
        raise
    except SystemExit as request:  # mp.spawn sends the traceback to the parent, and exits
        if _is_failure(request.code) and isinstance(request.__context__, Exception):
            note(request.__context__, _native.Reach.PROCESS)
        raise


def after_failure_of_thread(result: None, failure: threading.ExceptHookArgs) -> None:
    if isinstance(failure.exc_value, Exception):
        note(failure.exc_value, _native.Reach.THREAD)
