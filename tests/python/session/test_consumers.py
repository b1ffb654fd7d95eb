"""One row in the table of consumers gives an analysis an option, a subcommand and findings."""

import json
import re
from pathlib import Path

import pytest
import torch
import torch_simple_trace as st
from harness import CPP_BUILD, ROOT, line_of, python, run

pytestmark = pytest.mark.quick
MESSAGE = r"aten::mul\.Tensor \(#\d+\) gave a value that float16 cannot hold"


def example_command(*arguments):
    return run(CPP_BUILD / "tests/cpp/example_command", *arguments, check=False)


def record(scale, **options):
    with st.simple_trace(output=f"{scale}.trace", **options):
        torch.ones(3) * scale  # the guilty line


def page_data(recording):
    assert example_command("report", recording, "-o", "page.html").returncode == 0
    return json.loads(re.search(r'id="data">(.*)</script>', Path("page.html").read_text())[1])


def test_the_architecture_page_shows_the_example_as_it_is():
    example = (ROOT / "examples/analysis/fp16_range/fp16_range.h").read_text()
    assert example in (ROOT / "docs/architecture.md").read_text()


def test_it_runs_live_and_can_raise():
    done = python(f"""
        import ctypes, torch, torch_simple_trace as st
        ctypes.CDLL({str(CPP_BUILD / "tests/cpp/libexample_analysis.so")!r})
        with st.simple_trace(fp16_range=True):
            for scale in 1e4, 1e5, 1e6:
                torch.ones(3) * scale
        try:
            with st.simple_trace(fp16_range="raise"):
                torch.ones(3) * -1e5
        except st.CheckError as error:
            print(error)
    """)
    assert len(re.findall(MESSAGE, done.stderr)) == 1 and "script.py:6" in done.stderr
    assert re.match(MESSAGE, done.stdout) and "script.py:9" in done.stdout


def test_it_has_a_subcommand():
    record(10, norms=True)
    record(100_000, norms=True)
    record(200_000)
    healthy = example_command("fp16_range", "10.trace")
    assert healthy.returncode == 0 and healthy.stdout.startswith("Nothing was found.\nChecked ")
    text = example_command("fp16_range", "100000.trace")
    assert text.returncode == 1 and re.match(MESSAGE, text.stdout)
    [found] = json.loads(example_command("fp16_range", "100000.trace", "--json").stdout)["findings"]
    assert (found["rule"], found["certain"]) == ("fp16_range", True)
    assert found["at"]["line"] == line_of("# the guilty line", __file__)
    refused = example_command("fp16_range", "200000.trace")
    assert refused.returncode == 2 and "SIMPLE_TRACE=norms" in refused.stderr


def test_it_is_on_the_page_which_says_when_it_could_not_run():
    record(100_000, norms=True)
    record(200_000)
    [found] = page_data("100000.trace")["findings"]
    assert found["kind"] == "Range" and re.match(MESSAGE, found["text"])
    assert [op["op"] for op in found["around"][0]["ops"] if op["found"]] == ["aten::mul.Tensor"]
    assert page_data("200000.trace")["runs"][0]["notes"] == [
        "Recorded without norms, so there are no plots and no search for NaN"
        " and no check of float16's range."
    ]
