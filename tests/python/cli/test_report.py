"""The HTML page, as headless Chromium lays it out."""

import contextlib
import html
import re
import runpy
from pathlib import Path

import pytest
import torch
import torch_simple_trace as st
from harness import ROOT, command, run
from torch import nn

HOSTILE = "</script><img src=x onerror=alert(1)>{é}<!--"


def rendered(*arguments):
    """The page's elements once its script has run, and its text."""
    assert command("report", *arguments, "-o", "page.html").stderr == ""
    flags = "--headless --no-sandbox --disable-gpu --disable-background-networking --dump-dom"
    done = run(
        "chromium",
        *flags.split(),
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--enable-logging=stderr",
        f"--user-data-dir={Path('profile').resolve()}",
        Path("page.html").resolve().as_uri(),
    )
    assert "CONSOLE" not in done.stderr, done.stderr
    main = re.search(r"<main.*</main>", done.stdout, re.DOTALL)[0]
    return main, html.unescape(re.sub(r"<[^>]*>", " ", main))


@pytest.mark.quick
def test_findings_come_first_with_the_ops_around_them_and_then_plots_and_times():
    with st.simple_trace(norms=True, output="run.trace"):
        runpy.run_path(str(ROOT / "examples" / "exploding_layers.py"))
        with contextlib.suppress(RuntimeError):
            torch.ones(2, 3) @ torch.ones(2, 3)
    elements, text = rendered("run.trace")
    order = (
        "was made by",
        "without ending.*cannot be multiplied",
        "Activation norms",
        "Gradient norms",
        "Time by",
    )
    assert re.search(".*".join(order), text, re.DOTALL)
    assert elements.count('<tr class="found">') == 2 and elements.count("<svg") == 4
    assert '<path d="M' in elements and 'class="non-finite"' in elements
    assert not re.search(r"(src|href)=|url\(|@import", Path("page.html").read_text())


def test_two_runs_show_their_first_difference_and_names_stay_text():
    for name, slope in ("a", 0.1), ("b", 0.2):
        model = nn.Sequential()
        model.add_module(HOSTILE, nn.LeakyReLU(slope))
        with st.simple_trace(norms=True, hashes=True, output=f"{name} <b>é.trace"):
            model(-torch.ones(3)).sum().item()
    elements, text = rendered("a <b>é.trace", "b <b>é.trace")
    assert "negative_slope is 0.1 in a and 0.2 in b" in text and text.count("ops around it") == 2
    assert HOSTILE in text and "<b>é" in text and not re.search("<(img|b)[ >]", elements)


def test_two_runs_show_the_distance_of_each_module():
    for name, slope in ("a", 0.1), ("b", 0.2):
        model = nn.Sequential(nn.Tanh(), nn.LeakyReLU(slope), nn.Softplus())
        with st.simple_trace(hashes=True, output=f"{name}.trace"):
            model(-torch.arange(50.0)).tolist()
    elements, text = rendered("a.trace", "b.trace", "--rtol", "1e-3")
    assert "Distance by module" in text and "The first that differs is Sequential.1." in text
    assert elements.count('<circle class="dot"') == 1
    assert elements.count('<circle class="beyond"') == 3


def test_a_long_run_is_summarised_and_says_what_was_left_out():
    model = nn.Sequential(*(nn.Tanh() for _ in range(400)))
    with st.simple_trace(norms=True, output="run.trace"), torch.no_grad():
        for _ in range(250):
            model(torch.ones(2))
    _, text = rendered("run.trace")
    assert "Nothing was found" in text and "largest of 4 steps" in text
    assert "300 of 400 modules" in text and "376 quicker modules are left out" in text
    assert Path("page.html").stat().st_size < 1_000_000


@pytest.mark.quick
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run.trace", "-o", "run.trace"], "would overwrite"),
        (["run.trace", "-o", "missing/page.html"], "cannot write"),
        ([__file__, "-o", "page.html"], "recording"),
    ],
)
def test_bad_input_is_refused_and_loses_nothing(arguments, message):
    with st.simple_trace(output="run.trace"):
        torch.ones(2)
    done = command("report", *arguments, check=False)
    assert done.returncode == 2 and message in done.stderr
    assert list(st.load("run.trace")) and not Path("page.html").exists()
