"""Hands the columns that the core has read to any library that takes Arrow's C stream."""

import functools
import importlib
import io
import os
import warnings
from typing import Any

from torch_simple_trace import _native
from torch_simple_trace._native import ColumnType


class Table:
    """What `table()` returns. Each library that takes it reads the recordings from their start."""

    def __init__(self, recordings: list[bytes]) -> None:
        self._recordings = recordings

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        # nanoarrow makes a stream that is read on demand only from a file.
        ipc = importlib.import_module("nanoarrow.ipc")
        return ipc.InputStream.from_readable(_Batches(self._recordings)).__arrow_c_stream__()

    def to_pandas(self) -> Any:
        """The table as a pandas data frame. It needs pyarrow."""
        try:
            pyarrow = importlib.import_module("pyarrow")
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError("to_pandas() needs: pip install pandas pyarrow") from error
        return pyarrow.table(self).to_pandas()

    def __repr__(self) -> str:
        return f"<table of the calls in {len(self._recordings)} recording(s)>"


class _Batches:
    """A file in Arrow's stream format, which makes each batch when the one before has been read."""

    def __init__(self, recordings: list[bytes]) -> None:
        self._arrow = importlib.import_module("nanoarrow")
        self._reader = _native.TableReader(recordings)
        types = {
            ColumnType.INTEGER: self._arrow.int64(),
            ColumnType.REAL: self._arrow.float64(),
            ColumnType.FLAG: self._arrow.bool_(),
            ColumnType.TEXT: self._arrow.string(),
            ColumnType.INTEGERS: self._arrow.list_(self._arrow.int64()),
        }
        self._types = {kind: self._arrow.c_schema(one) for kind, one in types.items()}
        fields = {name: self._types[kind] for name, kind, _ in self._reader.columns()}
        self._schema = self._arrow.c_schema(self._arrow.struct(fields, nullable=False))
        self._unread = io.BytesIO()
        self._writer = self._arrow.ipc.StreamWriter.from_writable(self._unread)
        self._write(rows=0)

    def readinto(self, buffer: memoryview) -> int:
        if count := self._unread.readinto(buffer):
            return count
        if rows := self._reader.next_batch():
            self._write(rows)
            return self._unread.readinto(buffer)
        for warning in self._reader.warnings():
            warnings.warn(os.fsdecode(warning), stacklevel=2)
        return 0

    def _write(self, rows: int) -> None:
        columns = [self._array(kind, rows, buffers) for _, kind, buffers in self._reader.columns()]
        self._unread.seek(0)
        self._writer.write_array(
            self._arrow.c_array_from_buffers(self._schema, rows, [None], children=columns)
        )
        self._unread.truncate()
        self._unread.seek(0)

    def _array(self, kind: ColumnType, rows: int, buffers: list[memoryview]) -> Any:
        # The stream's reader validates it.
        make = functools.partial(self._arrow.c_array_from_buffers, validation_level="none")
        items = []
        if kind == ColumnType.INTEGERS:
            numbers = buffers.pop()
            items = [make(self._types[ColumnType.INTEGER], len(numbers) // 8, [None, numbers])]
        return make(self._types[kind], rows, buffers, children=items)
