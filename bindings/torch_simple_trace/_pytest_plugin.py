"""What `pytest --simple-trace=OPTIONS` does."""

import json
import os
import tempfile
import unittest
import warnings
from collections.abc import Generator
from pathlib import Path

import pytest
from torch_simple_trace import _exceptions, _native, _switches
from torch_simple_trace._children import Items


class SimpleTraceHint(UserWarning):
    """A finding that a correct program could also have caused, or a check that is incomplete."""

    __module__ = "torch_simple_trace"


class _TraceEachTest:
    def __init__(self, items: Items) -> None:
        self._items = items
        # Child processes append their findings to it. A forked one must not delete it as it exits.
        descriptor, self._spool_path = tempfile.mkstemp(prefix="simple-trace-")
        self._spool = os.fdopen(descriptor, "rb")

    def pytest_unconfigure(self) -> None:
        self._spool.close()
        Path(self._spool_path).unlink(missing_ok=True)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        __tracebackhide__ = True
        guard = _switches.Guard(self._items, spool=os.fsencode(self._spool_path))
        guard.__enter__()
        try:
            try:
                result = yield
            except (Exception, pytest.fail.Exception) as error:
                self._explain(error, guard.number, item)
                raise
            # pytest lets a unittest.TestCase catch its own exception, and raises it only later.
            if failures := getattr(item, "_excinfo", None):
                self._explain(failures[0].value, guard.number, item)
            reports = self._take_certain_and_warn(guard.number, item)
        finally:
            guard.__exit__(None, None, None)  # _explain() has said what ended it
        if reports:
            pytest.fail(reports, pytrace=False)
        return result

    def _explain(self, error: BaseException, guard: int, item: pytest.Item) -> None:
        """Adds the findings to the output of a test that has failed by itself."""
        is_verdict = isinstance(error, AssertionError | unittest.SkipTest)
        if isinstance(error, Exception) and not is_verdict and not item.get_closest_marker("xfail"):
            _exceptions.note(error, _native.Reach.TASK, guard)
        if reports := self._take_certain_and_warn(guard, item):
            item.add_report_section("call", "simple-trace", reports)

    def _take_certain_and_warn(self, guard: int, item: pytest.Item) -> str:
        collected = _native.take_collected(guard)
        reports = [
            (is_certain, text.decode(errors="backslashreplace")) for is_certain, text in collected
        ]
        for line in self._spool.readlines():
            is_certain, text = json.loads(line)
            reports.append((is_certain, f"In a child process: {text}"))
        for is_certain, text in reports:
            if not is_certain:
                number = (item.location[1] or 0) + 1
                warnings.warn_explicit(text, SimpleTraceHint, str(item.path), number)
        return "\n\n".join(text for is_certain, text in reports if is_certain)


def register(config: pytest.Config, options: str) -> None:
    try:
        items = _native.parse_request(os.fsencode(options))
        if items is not None:
            with _switches.Guard(items):
                pass  # a bad path or a missing compiler is one error, not one for each test
    except (ValueError, RuntimeError) as error:
        raise pytest.UsageError(f"--simple-trace: {error}") from None
    if items is not None:
        config.pluginmanager.register(_TraceEachTest(items), "simple-trace-each-test")
