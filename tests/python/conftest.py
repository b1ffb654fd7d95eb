import contextlib
import gc
import itertools
import os

import pytest
import torch_simple_trace as st
from harness import parse


def pytest_configure():
    # Tests run side by side, so an idle OpenMP thread that spins takes a core from another test.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # The default makes Python search the huge heaps of torch and transformers for cycles too often.
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def own_folder_and_tracing_off(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    st.disable_simple_trace()


@pytest.fixture
def op_library():
    """Makes libraries of custom ops that last until the test ends.

    A library that is merely dropped leaves its names in torch.ops, where Inductor trips over them.
    """
    import torch  # not before pytest_configure has set OpenMP's policy

    with contextlib.ExitStack() as stack:
        yield lambda name: stack.enter_context(torch.library._scoped_library(name, "FRAGMENT"))


@pytest.fixture
def recorded(tmp_path):
    """`with recorded(**options) as calls:` adds to run.trace, and loads it when the block ends."""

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
