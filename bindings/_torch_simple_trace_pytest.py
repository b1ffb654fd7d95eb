"""The `pytest11` entry point, which every run of pytest imports.

It is separate from the package, so that a run without `--simple-trace` does not import torch.
"""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("simple-trace").addoption(
        "--simple-trace",
        metavar="OPTIONS",
        help="trace each test with these options, such as check or nan, and fail it on a finding",
    )


def pytest_configure(config: pytest.Config) -> None:
    if (options := config.getoption("--simple-trace")) is not None:
        from torch_simple_trace._pytest_plugin import register

        register(config, options)
