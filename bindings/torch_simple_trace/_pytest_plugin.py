"""What `pytest --simple-trace=OPTIONS` does."""

import os
import unittest
import warnings
from collections.abc import Generator

import pytest
from torch_simple_trace import _endings, _native, _switches
from torch_simple_trace._children import Items


class SimpleTraceHint(UserWarning):
    """A finding that a correct program could also have caused."""

    __module__ = "torch_simple_trace"


class _TraceEachTest:
    def __init__(self, items: Items) -> None:
        self._items = items

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        __tracebackhide__ = True
        with _switches.numbered_guard(self._items, collects=True) as guard:
            try:
                result = yield
            except (Exception, pytest.fail.Exception) as error:
                _explain(error, guard, item)
                raise
            # pytest lets a unittest.TestCase catch its own exception, and raises it only later.
            if failures := getattr(item, "_excinfo", None):
                _explain(failures[0].value, guard, item)
            reports = _take_certain_and_warn(guard, item)
        if reports:
            pytest.fail(reports, pytrace=False)
        return result


def _explain(error: BaseException, guard: int, item: pytest.Item) -> None:
    """Adds the findings to the output of a test that has failed by itself."""
    is_verdict = isinstance(error, AssertionError | unittest.SkipTest)
    if isinstance(error, Exception) and not is_verdict and not item.get_closest_marker("xfail"):
        _endings.note(error, _native.Reach.TASK)
    if reports := _take_certain_and_warn(guard, item):
        item.add_report_section("call", "simple-trace", reports)


def _take_certain_and_warn(guard: int, item: pytest.Item) -> str:
    certain = []
    for is_certain, encoded in _native.take_collected(guard):
        report = encoded.decode(errors="backslashreplace")
        if is_certain:
            certain.append(report)
        else:
            line = (item.location[1] or 0) + 1
            warnings.warn_explicit(report, SimpleTraceHint, str(item.path), line)
    return "\n\n".join(certain)


def register(config: pytest.Config, options: str) -> None:
    try:
        items = _native.parse_request(os.fsencode(options))
        if items is not None:
            with _switches.guard(items):
                pass  # a bad path or a missing compiler is one error, not one for each test
    except (ValueError, RuntimeError) as error:
        raise pytest.UsageError(f"--simple-trace: {error}") from None
    if items is not None:
        config.pluginmanager.register(_TraceEachTest(items), "simple-trace-each-test")
