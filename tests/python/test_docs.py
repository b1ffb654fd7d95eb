"""The examples in the README and the manual print what the pages say, and the links work."""

import os
import re
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch_simple_trace as st
from harness import ROOT, interpreter, link_examples, parse

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PATIENCE_SECONDS = 60

# What may change with the run, the CPU or the version of torch. All other text must match exactly,
# including op names, source lines, steps, shapes and ranks.
VARYING = {
    r"[^\s=]*/(?=examples/)": "",
    r"\[\d+\.\d+\]": "[PID.TID]",
    r"(\(|  )#\d+": r"\1#INDEX",
    r"%\d+": "%ID",
    r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d": "DATE",
    r" +[\d.]+(ns|us|ms|s)\b": " DURATION",
    r"\b(norm|min|max|mean|inf)=[-\d.e+]+": r"\1=FIGURE",
    r"(its norm in steps \d+ to \d+:).*": r"\1 FIGURES",
    r"(?<![\w.])\d+\.\d+(e[-+]\d+)?": "DECIMAL",
    r"addmm: (?=mat1 and mat2)": "",
}


def examples(language):
    """One test case for each section that has such blocks, since they may build on each other."""
    block = re.compile(rf"^```{language}\n(.*?)^```", re.DOTALL | re.MULTILINE)
    return [
        pytest.param("".join(blocks), id=f"{page.stem}-{anchor(section.splitlines()[0])}")
        for page in PAGES
        if page.name != "rules.md"  # rules/test_pages.py runs those
        for section in page.read_text().split("\n## ")
        if (blocks := block.findall(section))
    ]


def anchor(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).strip().replace(" ", "-")


def without_varying_text(text):
    for pattern, placeholder in VARYING.items():
        text = re.sub(pattern, placeholder, text)
    return text


def matches(printed, documented):
    """In the documented text, `…` stands for part of a line, or alone for several lines."""
    pattern = "".join(
        r"(?:.*\n)+" if line == "…\n" else ".+".join(map(re.escape, line.split("…")))
        for line in without_varying_text(documented).splitlines(keepends=True)
    )
    return re.fullmatch(pattern, without_varying_text(printed)) is not None


class Shell:
    """One bash process, so that a command can refer to a job that an earlier one started."""

    END = "end of the command's output\n"

    def __init__(self, warm):
        if warm:
            Path("python").symlink_to(interpreter(warm))
        # The environment has no torchrun of its own if it borrows torch from another.
        Path("torchrun").write_text('#!/bin/sh\nexec python -m torch.distributed.run "$@"\n')
        Path("torchrun").chmod(0o755)
        link_examples()
        environment = {
            "PATH": f"{Path.cwd()}:{sys.prefix}/bin:{os.environ['PATH']}",
            "OMP_NUM_THREADS": "1",  # on such small tensors, more threads only spin
            "PYTHON_EXEC": interpreter(warm),  # for torchrun's ranks
            "GLOO_SOCKET_IFNAME": "lo",
            "PET_RDZV_BACKEND": "c10d",  # torchrun reads its options from these variables too
            "PET_RDZV_ENDPOINT": "127.0.0.1:0",
            "PET_LOCAL_ADDR": "127.0.0.1",
        }
        self.bash = subprocess.Popen(
            ["bash"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=os.environ | environment,
            start_new_session=True,
        )
        # torchrun stops its ranks when it gets SIGTERM.
        self.run("trap 'kill $(jobs -p) 2>/dev/null; wait' EXIT")

    def run(self, command):
        print(f'{{ {command}\n}} </dev/null; printf "{self.END}"', file=self.bash.stdin, flush=True)
        printed = ""
        while not printed.endswith(self.END):
            line = self.bash.stdout.readline()
            assert line, f"the shell exited during `{command}`:\n{printed}"
            printed += line
        return printed.removesuffix(self.END)

    def close(self):
        os.killpg(self.bash.pid, signal.SIGTERM)
        self.bash.communicate()


# The sweep repeats the examples with the real Python, which takes seconds to start each time.
@pytest.fixture(params=["compiler", pytest.param(None, id="real", marks=pytest.mark.sweep)])
def shell(request):
    with st.simple_trace(output=os.devnull):
        pass  # the first use compiles the tracer, and the examples should not wait for that
    opened = Shell(request.param)
    yield opened
    opened.close()


@pytest.mark.parametrize("transcript", examples("console"))
def test_console_examples_print_what_the_page_says(transcript, shell):
    for command, documented in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", transcript, re.M):
        printed = shell.run(command)
        # A job in the background may need more time to reach the state that the page describes.
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not matches(printed, documented) and time.monotonic() < deadline:
            if not shell.run("jobs -pr"):
                break
            time.sleep(0.5)
            printed = shell.run(command)
        assert matches(printed, documented), f"$ {command}\n{printed}\nis not\n\n{documented}"


@pytest.mark.parametrize("code", examples("python"))
def test_python_examples_print_a_trace_or_their_comments(code, capfd):
    Path("script.py").write_text(code)
    runpy.run_path(str(Path("script.py").resolve()))
    printed = capfd.readouterr().out
    if documented := re.findall(r"^# (.*\n)", code, re.MULTILINE):
        assert printed == "".join(documented)
    else:
        assert parse(printed, filtered=True)


REPORT = "aten::log (#154) at examples/a.py:14\n  step 2 of rank 0\n  f32[16,4] norm=90.283\n"


@pytest.mark.parametrize(
    ("old", "new", "accepted"),
    [
        ("#154", "#7", True),
        ("90.283", "90", True),
        ("examples/", "/home/me/examples/", True),
        ("aten::log", "aten::log2", False),
        ("a.py:14", "a.py:15", False),
        ("step 2", "step 3", False),
        ("rank 0", "rank 1", False),
        ("[16,4]", "[16,8]", False),
        ("283\n", "283\nTraceback\n", False),
    ],
)
def test_the_comparison_ignores_only_what_varies(old, new, accepted):
    assert matches(REPORT.replace(old, new), REPORT) == accepted


@pytest.mark.quick
def test_links_lead_to_files_and_headings():
    broken = []
    for page in {*PAGES, *ROOT.glob("*.md")}:
        for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (heading and heading not in anchors_in(target)):
                broken.append(f"{page.name}: {path}#{heading}")
    assert not broken


def anchors_in(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    return [anchor(heading) for heading in re.findall(r"^#+ (.*)", prose, re.MULTILINE)]


@pytest.mark.quick
def test_the_architecture_page_shows_the_example_rule_as_it_is():
    [shown] = re.findall(
        r"```cpp\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL
    )
    assert shown in (ROOT / "examples/rule/fp16_range.cpp").read_text()
