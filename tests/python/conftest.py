"""The fixtures import torch when they run, so that pytest's controller never has to."""

import contextlib
import faulthandler
import gc
import itertools
import os

import pytest
import warm
from harness import parse

GRACE_SECONDS = 20
REAL_STDERR = pytest.StashKey[int]()


def pytest_configure(config):
    # Tests run side by side, so an idle OpenMP thread that spins takes a core from another test.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # The default makes Python search the huge heaps of torch and transformers for cycles too often.
    gc.set_threshold(20_000)
    config.stash[REAL_STDERR] = os.dup(2)
    if not hasattr(config, "workerinput"):
        warm.start_server()


def pytest_collection_modifyitems(items):
    """Long tests go first, so that no worker is left with one when the others have finished."""
    items.sort(key=lambda item: item.get_closest_marker("timeout") is None)


def pytest_timeout_set_timer(item, settings):
    """pytest-timeout's signal cannot end a test that hangs in C++, so this ends its process."""
    stderr = item.config.stash[REAL_STDERR]
    faulthandler.dump_traceback_later(settings.timeout + GRACE_SECONDS, exit=True, file=stderr)


def pytest_timeout_cancel_timer():
    faulthandler.cancel_dump_traceback_later()


@pytest.fixture(autouse=True)
def own_folder_and_tracing_off(tmp_path, monkeypatch):
    import torch_simple_trace as st

    monkeypatch.chdir(tmp_path)
    yield
    st.disable_simple_trace()


@pytest.fixture
def op_library():
    """Makes libraries of custom ops that last until the test ends.

    A library that is merely dropped leaves its names in torch.ops, where Inductor trips over them.
    """
    import torch

    with contextlib.ExitStack() as stack:
        yield lambda name: stack.enter_context(torch.library._scoped_library(name, "FRAGMENT"))


@pytest.fixture
def recorded(tmp_path):
    """`with recorded(**options) as calls:` adds to run.trace, and loads it when the block ends."""
    import torch_simple_trace as st

    @contextlib.contextmanager
    def record(**options):
        calls = []
        with st.simple_trace(output=tmp_path / "run.trace", **options):
            yield calls
        calls += st.load(tmp_path / "run.trace")

    return record


@pytest.fixture
def traced(tmp_path):
    """`with traced(**options) as calls:` fills `calls` when the block ends."""
    import torch_simple_trace as st

    counter = itertools.count()

    @contextlib.contextmanager
    def trace(**options):
        path = tmp_path / f"trace{next(counter)}.txt"
        calls = []
        with st.simple_trace(output=path, **options):
            yield calls
        filtered = not options.keys().isdisjoint({"op", "skip", "depth", "module", "phase"})
        calls += parse(path.read_text(), filtered=filtered) if path.exists() else []

    return trace
