"""The examples in the README and the docs run."""

import re
import sys
from pathlib import Path

import pytest
from harness import ROOT, parse, python, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.DOTALL | re.MULTILINE)
    return [block for page in PAGES for block in pattern.findall(page.read_text())]


def wording(text):
    """Without the numbers and folders that differ from one machine to the next."""
    return re.sub(r"-?\d[\d.e+-]*|\S*examples/", "", text).split()


@pytest.mark.parametrize("code", blocks("python"))
def test_python_examples_print_a_trace_or_what_they_show(code):
    printed = python(code).stdout
    if shown := re.findall(r"^# (.*)", code, re.MULTILINE):
        assert wording(printed) == wording("\n".join(shown))
    else:
        assert parse(printed, filtered=True)


@pytest.mark.parametrize("session", blocks("console"), ids=lambda text: text.split()[1])
def test_console_examples_print_what_they_show(session):
    Path("examples").symlink_to(ROOT / "examples")
    for typed, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", session, re.MULTILINE):
        done = run("bash", "-c", f'PATH="{sys.prefix}/bin:$PATH"; {typed} 2>&1')
        assert not shown or wording(done.stdout) == wording(shown)


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
