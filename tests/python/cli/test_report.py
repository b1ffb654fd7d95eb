"""The HTML page, as headless Chromium lays it out."""

import contextlib
import html
import json
import re
import runpy
from pathlib import Path

import pytest
import torch
import torch_simple_trace as st
from harness import ROOT, command, line_of, run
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


def plotted():
    """The numbers of each plot of the last page, by row."""
    data = re.search(r'id="data">(.*?)</script>', Path("page.html").read_text())[1]
    plots = json.loads(data)["runs"][0]["plots"]
    return {
        name: {row["name"]: row["values"] for row in grid["rows"]}
        for name, grid in plots.items()
        if isinstance(grid, dict)
    }


class Normed(nn.Module):
    """Its backward pass makes huge values that are no parameter's gradient."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(0.002 * torch.randn(9, 8))
        self.left, self.right = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(4))

    def forward(self):
        normed = self.table * self.table.square().mean(1, keepdim=True).rsqrt()
        return (normed * torch.cat([self.left, self.right]) - 1).square().mean()


@pytest.mark.parametrize("way", ["plain", "scaled", "nesterov", "closure", "no optimizer"])
def test_the_plots_hold_the_true_losses_gradients_and_updates(way):
    torch.manual_seed(0)
    model = Normed()
    optimizer = torch.optim.SGD(
        model.parameters(), 1e-5, momentum=0.9, nesterov=way == "nesterov", foreach=True
    )
    scaler = torch.amp.GradScaler("cpu", enabled=way == "scaled")
    true = {"losses": {}, "gradients": {}, "updates": {}}

    def note(plot, name, number):
        true[plot].setdefault(name, []).append(float(number.detach()))

    def closure():
        model.zero_grad()
        loss = model()
        scaler.scale(loss).backward()  # the loss
        with st.no_trace():
            note("losses", f"test_report.py:{line_of('# the loss', __file__)}", loss)
            for name, parameter in model.named_parameters():
                note("gradients", f"Normed.{name}", parameter.grad.norm() / scaler.get_scale())

    with st.simple_trace(norms=True, output="run.trace"):
        for _ in range(5):
            with st.no_trace():
                before = [parameter.detach().double() for parameter in model.parameters()]
            if way == "closure":
                optimizer.step(closure)
            else:
                closure()
            if way == "no optimizer":
                continue
            if way != "closure":
                scaler.step(optimizer)
                scaler.update()
            with st.no_trace():
                for old, (name, new) in zip(before, model.named_parameters(), strict=True):
                    note("updates", f"Normed.{name}", (new - old).norm() / old.norm())
    command("report", "run.trace", "-o", "page.html")
    plots = plotted()
    for name, rows in true.items():
        assert plots.get(name, {}) == {
            row: pytest.approx(values, rel=1e-4) for row, values in rows.items()
        }


def test_the_page_of_a_training_run_leads_with_its_finding_and_draws_every_plot():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(
        [{"params": model[0].parameters(), "lr": 0}, {"params": model[1].parameters()}], 0.01
    )
    with st.simple_trace(check=True, output="run.trace"):
        for _ in range(6):
            model(torch.ones(64, 4)).square().mean().backward()
            optimizer.step()
    elements, text = rendered("run.trace")
    order = "stale_gradient", "zero_grad", "Loss", "Memory", "Gradient norms", "Relative updates"
    assert re.search(".*".join(order), text, re.DOTALL)
    assert elements.count("<svg") == 8 and "NaN " not in re.sub(r">[^<]*<", "", elements)
    assert 'class="zero"' in elements and "Sequential.1.weight: " in text
    peak = json.loads(command("memory", "run.trace", "--json").stdout)["devices"][0]["peak_bytes"]
    assert max(plotted()["memory"]["cpu"]) == peak


@pytest.mark.quick
def test_findings_come_first_with_links_to_their_ops_and_then_plots_and_times():
    with st.simple_trace(norms=True, output="run.trace"):
        runpy.run_path(str(ROOT / "examples" / "exploding_layers.py"))
        with contextlib.suppress(RuntimeError):
            torch.ones(2, 3) @ torch.ones(2, 3)
    elements, text = rendered("run.trace")
    order = (
        "was made by",
        "The learning rate is too high",
        "without ending.*cannot be multiplied",
        "Activation norms",
        "Gradient norms",
        "Time by",
    )
    assert re.search(".*".join(order), text, re.DOTALL)
    assert (
        len(re.findall(r"Show \S+ \(#\d+\) in run.trace", text)) == 3
        and elements.count("<svg") == 7
    )
    assert "The loss jumps" not in text
    assert '<path d="M' in elements and 'class="non-finite"' in elements
    without_data = re.sub(r'id="data">.*?</script>', "", Path("page.html").read_text())
    assert not re.search(r"(src|href)=|url\(|@import", without_data)


def test_two_runs_show_their_first_difference_and_names_stay_text():
    for name, slope in ("a", 0.1), ("b", 0.2):
        model = nn.Sequential()
        model.add_module(HOSTILE, nn.LeakyReLU(slope))
        with st.simple_trace(norms=True, hashes=True, output=f"{name} <b>é.trace"):
            model(-torch.ones(3)).sum().item()
    elements, text = rendered("a <b>é.trace", "b <b>é.trace")
    assert "negative_slope is 0.1 in a and 0.2 in b" in text and elements.count("row chosen") == 2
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
    assert Path("page.html").stat().st_size < 15_000_000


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
