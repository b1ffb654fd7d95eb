"""A logger that compiled code can call."""

import logging
import sys
import types
from pathlib import Path
from typing import Any

import torch
from torch_simple_trace._probes import firing
from torch_simple_trace._probes.probe import Probe, Ranks, rank_prefix
from torch_simple_trace._torch_internals import probing

_Caller = tuple[str, int, str]
# The loggers, by name. Dynamo guards on the attributes that it reads through this object, so
# changing a logger's level causes a recompilation.
_loggers = types.SimpleNamespace()


class Logger:
    """Offers the methods of a `logging.Logger` as probes. The real logger is in `logger`."""

    # This is not a subclass of logging.Logger, because Dynamo breaks the graph at calls on those.
    def __init__(self, name: str) -> None:
        self.logger = logging.getLogger(name)
        self._name = name
        parts = name.split(".") if name else []
        lineage = [".".join(parts[:count]) for count in range(len(parts), -1, -1)]
        self._lineage = [vars(logging.getLogger(ancestor)) for ancestor in lineage]
        self._manager = vars(logging.root.manager)

    def debug(self, message: str, *args: object, rank: Ranks = None, **options: Any) -> None:
        self.log(logging.DEBUG, message, *args, rank=rank, **options)

    def info(self, message: str, *args: object, rank: Ranks = None, **options: Any) -> None:
        self.log(logging.INFO, message, *args, rank=rank, **options)

    def warning(self, message: str, *args: object, rank: Ranks = None, **options: Any) -> None:
        self.log(logging.WARNING, message, *args, rank=rank, **options)

    def error(self, message: str, *args: object, rank: Ranks = None, **options: Any) -> None:
        self.log(logging.ERROR, message, *args, rank=rank, **options)

    def critical(self, message: str, *args: object, rank: Ranks = None, **options: Any) -> None:
        self.log(logging.CRITICAL, message, *args, rank=rank, **options)

    def log(
        self,
        level: int,
        message: str,
        *args: object,
        rank: Ranks = None,
        extra: dict[str, object] | None = None,
    ) -> None:
        if self.isEnabledFor(level):
            firing.fire(_Record, (rank, self._name, _caller()), (level, message, args, extra))

    def isEnabledFor(self, level: int) -> bool:
        if self._lineage[0]["disabled"] or self._manager["_disable"] >= level:
            return False
        for logger in self._lineage:
            if logger["level"] != logging.NOTSET:
                return bool(level >= logger["level"])
        return True

    def __getattr__(self, name: str) -> Any:
        """Forwards `setLevel`, `addHandler` and all other attributes to the real logger."""
        return getattr(object.__getattribute__(self, "logger"), name)


def get_logger(name: str | None = None) -> Logger:
    """Like `logging.getLogger`, for calls that must not break a graph."""
    logger: Logger = getattr(_loggers, _attribute_for(name or ""))
    return logger


def _attribute_for(name: str) -> str:
    attribute = f"logger_{name.encode().hex()}"
    if not hasattr(_loggers, attribute):
        setattr(_loggers, attribute, Logger(name))
    return attribute


def _caller() -> _Caller:
    if torch.compiler.is_dynamo_compiling():
        return _traced_caller()
    frame = sys._getframe(1)
    while frame.f_code.co_filename == __file__ and frame.f_back is not None:
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name


def _traced_caller() -> _Caller:
    frames = [frame for frame in probing.traced_frames() if frame.filename != __file__]
    if not frames:
        return "(unknown file)", 0, "(unknown function)"
    return frames[-1].filename, frames[-1].lineno or 0, frames[-1].name


class _Record(Probe):
    keeps_tensors = True  # a handler may keep the record

    def __init__(self, rank: Ranks, logger: str, caller: _Caller) -> None:
        super().__init__(rank)
        self.name = f"the logger call at {Path(caller[0]).name}:{caller[1]}"
        self._logger, self._caller = logging.getLogger(logger), caller

    def forward(self, *values: Any) -> None:
        level, message, args, extra = values
        file, line, function = self._caller
        record = self._logger.makeRecord(
            self._logger.name, level, file, line, message, args, None, function, extra
        )
        try:
            text = record.getMessage()
        except (LookupError, ValueError, TypeError) as error:
            raise ValueError(
                f"{self.name}: the format {message!r} does not fit its {len(args)} argument(s) "
                f"({error}): give one %s for each"
            ) from None
        if prefix := rank_prefix():
            record.msg = f"{prefix}{message}"
        self._logger.handle(record)
        self.said.append(text)


probing.runs_while_dynamo_traces(_attribute_for)
probing.runs_while_dynamo_traces(_traced_caller)
