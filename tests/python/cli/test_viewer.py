"""The page's trace, as a reader clicks through it in Chromium."""

import re
import shutil
from pathlib import Path

import pytest
import torch
import torch_simple_trace as st
from harness import command
from playwright.sync_api import sync_playwright
from torch import nn


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def opened(browser):
    """Opens the page of some recordings. The test fails if that throws or asks for a URL."""
    context = browser.new_context(offline=True)
    page, complaints = context.new_page(), []
    page.on("pageerror", lambda error: complaints.append(error))
    page.on("console", lambda message: complaints.append(message.text))
    page.on(
        "request", lambda request: request.url.startswith("file:") or complaints.append(request)
    )

    def open_page(*paths):
        if paths:
            command("report", *paths, "-o", "page.html")
        page.goto(Path("page.html").resolve().as_uri())
        return page

    yield open_page
    context.close()
    assert complaints == []


def chosen(page):
    """The marked row of each viewer, after checking that the reader can see it."""
    rows = page.locator(".row.chosen").all()
    for row, tree in zip(rows, page.locator(".tree").all(), strict=True):
        box, outer = row.bounding_box(), tree.bounding_box()
        assert outer["y"] <= box["y"] < outer["y"] + outer["height"]
    return [row.inner_text() for row in rows]


def row_with(page, text, inside=".tree"):
    return page.locator(f"{inside} .row", has_text=text).first


def record(path="run.trace", slope=0.1, bad_step=None, **options):
    torch.manual_seed(0)
    blocks = (
        nn.Sequential(nn.Linear(4 + n, 5 + n), nn.LeakyReLU(slope if n == 2 else 0.1))
        for n in range(4)
    )
    model = nn.Sequential(*blocks)
    optimizer = torch.optim.SGD(model.parameters())
    with st.simple_trace(output=path, **options):
        for step in range(3):
            with torch.autocast("cpu"):
                scores = model(torch.randn(2, 4))
            (scores.float().square().mean() - 99 * (step == bad_step)).sqrt().backward()
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.quick
def test_a_reader_opens_a_module_and_an_op_and_follows_a_tensor(opened):
    record()
    page = opened("run.trace")
    layer = row_with(page, re.compile(r"^Sequential.2 \(%\d+ bf16\[2,6\]\) -> %\d+ bf16\[2,7\]"))
    layer.locator(".title").click()
    linear = row_with(page, "Sequential.2.0.weight")
    linear.locator(".title").first.click()
    assert "AutocastCPU" in page.inner_text(".tree") and row_with(page, "aten::to(").is_visible()

    linear.locator(".argument").first.click()
    assert "aten::leaky_relu" in chosen(page)[0] and page.inner_text(".path").endswith(
        "Sequential.1.1"
    )
    assert re.search(
        r"1 op made %\d+.*leaky_relu.*used %\d+.*aten::linear",
        page.inner_text(".matches"),
        re.DOTALL,
    )
    row_with(page, "aten::linear", ".matches").locator(".title").click()
    assert "Sequential.2.0.weight" in chosen(page)[0]


def test_search_finds_modules_shapes_calls_and_casts(opened):
    record()
    page = opened("run.trace")
    call = next(c for c in st.load("run.trace") if c["op"] == "aten::addmm" and c["step"] == 2)
    for query, found in [
        ("sequential.3.1 BACKWARD", "aten::leaky_relu_backward"),
        ("linear [2,8]", "Sequential.3.0.weight"),
        (f"#{call['index']}", "aten::addmm"),
        (f"%{call['outputs'][0]['id']}", f"#{call['index']} "),
    ]:
        page.fill("input[type=search]", query)
        assert found in chosen(page)[0]
    page.fill("input[type=search]", "<b>(")
    assert page.inner_text(".matches") == "0 ops for “<b>(”"
    page.click("text='dtype changes'")
    assert "[f32 to bf16]" in chosen(page)[0] and "[bf16 to f32]" in page.inner_text(".matches")


def test_it_opens_at_the_finding_and_leads_back_there(opened):
    record(norms=True, bad_step=1)
    page = opened("run.trace")
    for way_back in ".finding .link", "text='NaN and errors'":
        assert re.match(r"aten::sqrt.*nan=1", chosen(page)[0]) and "step 1" in page.inner_text(
            ".path"
        )
        page.fill("input[type=search]", "randn")
        assert "aten::randn" in chosen(page)[0]
        page.click(way_back)
    assert "aten::sqrt" in chosen(page)[0]


def test_two_runs_stand_side_by_side_at_their_first_difference(opened):
    record("a.trace", hashes=True)
    record("b.trace", slope=0.2, hashes=True)
    page = opened("a.trace", "b.trace")
    a, b = chosen(page)
    assert "negative_slope=0.1" in a and "negative_slope=0.2" in b
    left, right = (tree.bounding_box() for tree in page.locator(".tree").all())
    assert left["y"] == right["y"] and left["x"] + left["width"] < right["x"]
    page.select_option("select", "b.trace")
    assert len(chosen(page)) == 1


def test_a_long_recording_keeps_its_ends_and_its_finding_and_says_what_it_left_out(opened):
    with st.simple_trace(norms=True, output="run.trace"):
        x = torch.ones(2)
        for number in range(500_000):
            x.sin() if number != 250_000 else x.neg().log().sum().item()
        x.tanh()
    page = opened("run.trace")
    assert "aten::log" in chosen(page)[0] and row_with(page, "aten::neg").is_visible()
    held, left_out = re.search(
        r"holds ([\d,]+) calls, and leaves out ([\d,]+)", page.inner_text("#trace")
    ).groups()
    total = re.search(r"Checked (\d+) calls", page.inner_text("#findings"))[1]
    assert int(held.replace(",", "")) + int(left_out.replace(",", "")) == int(total)
    assert page.locator(".tree .note", has_text="calls are left out here").count() == 2
    rows = page.locator(".tree .row").count()
    page.locator(".tree .link").first.click()
    assert rows < 500 and page.locator(".tree .row").count() == rows + 200
    row_with(page, "aten::sin").locator(".argument").click()
    assert "aten::ones" in chosen(page)[0]
    page.fill("input[type=search]", "tanh")
    assert "aten::tanh" in chosen(page)[0]


def test_plots_keep_the_numbers_that_tell_layers_apart(opened):
    def nested(*names):
        module = nn.Sequential()
        module.add_module(names[0], nested(*names[1:]) if names[1:] else nn.Linear(2, 2))
        return module

    layers = [nested("cross_attention_of_the_block", "output_projection") for _ in range(3)]
    model = nn.Sequential()
    model.add_module("a_rather_long_backbone", nn.Sequential(*layers))
    with st.simple_trace(norms=True, output="run.trace"):
        model(torch.ones(2)).sum().backward()
    labels = opened("run.trace").locator(".norms svg").first.locator("text:has(title)")
    shown = labels.evaluate_all("all => all.map(text => text.firstChild.data)")
    assert [re.findall(r"\d+", label) for label in shown] == [["0"], ["1"], ["2"]]
    assert max(map(len, shown)) <= 32


def test_a_notebook_gets_the_same_viewer_in_a_frame(opened):
    with st.simple_trace(output="it's <b>&amp;.trace") as trace:
        nn.Tanh()(torch.ones(3))
    Path("page.html").write_text(trace._repr_html_())
    frame = opened().frame_locator("iframe")
    assert "aten::tanh" in frame.locator(".row.chosen").inner_text()
    assert frame.locator(".run h2").inner_text().endswith("it's <b>&amp;.trace")
