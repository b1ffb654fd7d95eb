"""What a verdict says that it has covered, and the exit status that follows."""

import json
import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch_simple_trace as st
from harness import ROOT, command, findings, messages, python
from torch import nn


def verdict(*words):
    """The status, the status with --strict, and the JSON."""
    done = command(*words, "--json", check=False)
    strict = command(*words, "--strict", check=False)
    return done.returncode, strict.returncode, json.loads(done.stdout)


def reasons(found):
    return " ".join(one["reason"] for one in found["not_checked"])


def train(steps, model=None):
    torch.manual_seed(0)
    model = model or nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(3, 4)).square().mean().backward()
        optimizer.step()


def page_data(*paths):
    command("report", *paths, "-o", "page.html")
    text = Path("page.html").read_text()
    return json.JSONDecoder().raw_decode(text[text.index('{"findings"') :])[0]


@pytest.mark.quick
def test_a_whole_recording_of_a_healthy_run_is_clean_even_when_strict():
    for name in "a.trace", "b.trace":
        with st.simple_trace(check=True, hashes=True, output=name):
            train(12)
    for words in ["check", "a.trace"], ["nan", "a.trace"], ["diff", "a.trace", "b.trace"]:
        status, strict, found = verdict(*words)
        assert (status, strict, found["incomplete"], found["not_checked"]) == (0, 0, None, [])
    calls = len(list(st.load("a.trace")))
    assert command("check", "a.trace").stdout == (
        f"Nothing was found.\nChecked {calls} calls in steps 0 to 11.\n"
    )


@pytest.mark.parametrize(
    ("options", "steps", "reason"),
    [
        ({"check": True, "keep": "128KB"}, 100, "keep=128KB dropped the oldest calls"),
        ({"check": True, "steps": "2-20"}, 30, "steps=2-20 left out"),
        ({"check": True, "this_thread": True}, 12, "this_thread left out"),
        ({"check": True}, 3, "only 3 steps"),
        ({}, 12, "the recording has no norms"),
    ],
)
def test_what_the_user_left_out_is_stated_and_counts_only_when_strict(options, steps, reason):
    with st.simple_trace(output="run.trace", **options):
        train(steps)
    status, strict, found = verdict("check", "run.trace")
    assert (status, strict, found["incomplete"]) == (0, 3, None) and reason in reasons(found)
    assert reason in command("check", "run.trace").stdout
    assert reason in " ".join(page_data("run.trace")["coverage"])


def test_ops_that_a_block_hid_or_took_over_are_stated():
    with st.simple_trace(norms=True, output="run.trace"):
        torch.eye(2).to_sparse()
        with st.no_trace():
            torch.ones(1)
        with st.simple_trace(output=os.devnull):
            torch.ones(1)
    status, _, found = verdict("nan", "run.trace")
    assert status == 0
    assert all(word in reasons(found) for word in ("no_trace", "inner block", "sparse"))


def test_a_hint_fails_only_when_strict():
    with st.simple_trace(norms=True, output="run.trace"):
        (-torch.ones(2)).log()
    assert verdict("nan", "run.trace")[:2] == (0, 1)


def test_a_diff_without_hashes_has_lost_nothing():
    for name in "a.trace", "b.trace":
        with st.simple_trace(output=name):
            train(2)
    status, strict, found = verdict("diff", "a.trace", "b.trace")
    assert (status, strict, found["incomplete"]) == (0, 3, None) and "structure" in reasons(found)


@pytest.mark.quick
def test_every_verdict_on_a_cut_recording_is_incomplete():
    with st.simple_trace(check=True, hashes=True, memory=True, output="whole.trace"):
        train(12)
    Path("cut.trace").write_bytes(Path("whole.trace").read_bytes()[:-1000])
    for words in ["check"], ["nan"], ["diff", "whole.trace"]:
        status, _, found = verdict(*words, "cut.trace")
        assert status == 3 and "'cut.trace' is cut short" in found["incomplete"]
        assert command(*words, "cut.trace", check=False).stdout.startswith("Incomplete: ")
    assert "cut short" in json.loads(command("memory", "cut.trace", "--json").stdout)["incomplete"]
    page = page_data("cut.trace")
    assert "cut short" in page["incomplete"] and "Nothing" not in page["all_clear"]


def test_a_rank_is_missing_unless_the_user_left_it_out():
    for folder, chosen, ranks in ("chosen", ",rank=0-1", "012"), ("lost", "", "01"):
        for rank in ranks:
            python(
                "import torch, torch_simple_trace; torch.ones(1)",
                trace=f"norms,output={folder}/run.trace{chosen}",
                env={"RANK": rank, "WORLD_SIZE": "3"},
                warm="torch",
            )
    status, strict, found = verdict("nan", "chosen")
    assert (status, strict) == (0, 3) and "rank= left out all but ranks 0-1" in reasons(found)
    status, _, found = verdict("nan", "lost")
    assert status == 3 and "rank 2 is missing" in found["incomplete"]
    assert verdict("nan", "lost/run.rank0.trace")[:2] == (0, 3)
    Path("chosen/run.rank1.trace").unlink()
    assert "rank 1 is missing" in verdict("nan", "chosen")[2]["incomplete"]


def test_a_run_that_has_not_ended_is_stated_and_a_copy_of_it_is_incomplete():
    with st.simple_trace(norms=True, output="live.trace"):
        torch.ones(1)
        status, _, found = verdict("nan", "live.trace")
    assert status == 0 and "still running" in reasons(found)
    copying = "import shutil, torch; torch.ones(1); shutil.copy('run.trace', 'copy.trace')"
    python(copying, trace="norms,output=run.trace", warm="torch")
    assert verdict("nan", "run.trace")[0] == 0 and verdict("nan", "copy.trace")[0] == 3


EARLY_END = """
    import os, sys, torch, torch_simple_trace as st
    with st.simple_trace(check=True, output="out/run.trace"):
        exec(sys.argv[1])
        torch.ones(1)
"""


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("open('missing.csv')", 1),
        ("sys.exit(2)", 3),
        ("os._exit(1)", 3),
        (f"os.kill(os.getpid(), {signal.SIGKILL.value})", 3),
    ],
)
def test_a_run_that_dies_before_its_first_op_is_not_taken_for_the_previous_one(ending, status):
    python(EARLY_END, "", warm="torch")
    python(EARLY_END, ending, warm="torch", check=False)
    for path in "out", "out/run.trace":
        done = command("check", path, check=False)
        assert done.returncode == status
        assert ("FileNotFoundError" if status == 1 else "has recorded no op") in done.stdout
    python(EARLY_END, "", warm="torch")
    assert not list(Path("out").glob(".*")) and command("check", "out/run.trace")


def test_a_run_that_cannot_be_traced_is_not_taken_for_the_previous_one(tmp_path):
    python("import torch; torch.ones(1)", trace="norms,output=run.trace", warm="torch")
    env = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "CXX": "no-such-compiler"}
    done = python(
        "import torch; torch.ones(1)", trace="norms,output=run.trace", env=env, warm="torch"
    )
    assert "not tracing" in done.stderr and verdict("check", ".")[0] == 3


def test_the_live_check_goes_on_when_its_output_fails(capfd):
    for output in "run.trace", "/dev/full":
        weight = nn.Parameter(-torch.ones(2))
        with pytest.raises(st.NonFiniteError), st.simple_trace(check="raise", output=output):
            weight.neg()
            if output == "run.trace":
                os.truncate(output, 0)
            weight.sqrt().sum().backward()
        assert "stopped, but the rest goes on" in capfd.readouterr().err


class Idle(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.idle = nn.ParameterList(torch.ones(1) for _ in range(count))
        self.encoder, self.head = nn.Linear(4, 4), nn.Linear(4, 1)

    def forward(self, x):
        return self.head(torch.tensor(self.encoder(x).tolist()))


def test_idle_parameters_do_not_hide_a_cut_graph():
    with st.simple_trace(check=True, output="run.trace"):
        train(12, Idle(1500))
    assert [one["rule"] for one in findings("run.trace")] == ["no_gradient"]


def test_a_full_table_makes_the_verdict_incomplete_live_and_recorded(capfd):
    with st.simple_trace(nan=True, ignore="*:*", output="run.trace"):
        x = -torch.ones(1)
        kept = [x.log() for _ in range(10_001)]
    assert "Incomplete: the table of unused results with NaN was full" in capfd.readouterr().err
    status, _, found = verdict("nan", "run.trace")
    assert status == 3 and "was full at 10000" in found["incomplete"] and kept


def test_memory_counts_quantized_tensors_and_says_that_it_cannot_count_mkldnn():
    with st.simple_trace(memory=True, output="run.trace"):
        x = torch.ones(2**18)
        kept = [torch.quantize_per_tensor(x, 0.1, 0, torch.qint32) for _ in range(10)]
        kept.append(torch.ones(1).to_mkldnn())
    found = json.loads(command("memory", "run.trace", "--json").stdout)
    assert found["devices"][0]["peak_bytes"] == pytest.approx(11 * 2**20, rel=0.02)
    assert "mkldnn" in reasons(found)


@pytest.mark.parametrize("is_printed_first", [False, True])
def test_printed_nans_do_not_crowd_out_one_that_reaches_the_loss(is_printed_first):
    done = python(
        f"""
        import torch, torch_simple_trace as st
        x, w = -2 * torch.ones(1), torch.nn.Parameter(-torch.ones(1))
        with st.simple_trace(dump="dumps"):
            for name in "log log2 log10 log1p rsqrt acosh acos asin atanh".split():
                getattr(torch, name)(x).item()
            loss = w.sqrt().sum()
            if {is_printed_first}:
                loss.item()
            loss.backward()
        """,
        warm="torch",
    )
    *lesser, notice, last = messages(done)
    assert len(lesser) == 5 and "further findings of this kind are left out" in notice
    assert "aten::sqrt" in last and list(Path("dumps").glob("sqrt-*"))


def test_a_printed_nan_that_then_reaches_the_loss_is_reported_once(capfd):
    with st.simple_trace(nan=True, output="run.trace"):
        loss = nn.Parameter(-torch.ones(1)).sqrt().sum()
        loss.item(), loss.backward()
    assert capfd.readouterr().err.count("was made by") == 1 == len(findings("run.trace"))


def test_a_printed_overflow_does_not_hide_one_that_reaches_the_loss(capfd):
    with st.simple_trace(nan=True, output="run.trace"):
        torch.tensor(100.0).exp().item()
        nn.Parameter(torch.full((2,), 100.0)).cosh().sum().backward()
    assert "aten::cosh" in capfd.readouterr().err
    assert [one["at"]["op"] for one in findings("run.trace")] == ["aten::exp", "aten::cosh"]


GUILTY, EDITED = "x.log().item()  # secret", "not shown, because the file has changed"


def test_a_line_is_quoted_only_while_the_file_still_has_it():
    python(
        f"import torch\nx = -torch.ones(1)\n{GUILTY}\n",
        trace="norms,output=run.trace",
        warm="torch",
    )
    assert b"secret" not in Path("run.trace").read_bytes()
    script = Path("script.py")
    original, times = script.read_text(), script.stat()
    for text, shown in (
        (original + "print('more')\n", GUILTY),
        ("import os\n" + original, EDITED),
        (original.replace("log", "abs"), EDITED),
        ("pass\n", EDITED),
        (original, GUILTY),
    ):
        script.write_text(text)
        os.utime(script, ns=(times.st_atime_ns, times.st_mtime_ns))
        assert shown in findings("run.trace")[0]["report"].partition("script.py:3\n")[2]


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_line_that_is_edited_before_its_first_op_is_not_quoted(is_edited, capfd):
    text = f"def fail(x):\n    {GUILTY}\n"
    Path("module.py").write_text(text)
    variables = {}
    exec(compile(text, str(Path("module.py").resolve()), "exec"), variables)
    time.sleep(0.02)
    Path("module.py").write_text(text.replace("log", "abs") if is_edited else text)
    with st.simple_trace(nan=True):
        variables["fail"](-torch.ones(1))
    report = capfd.readouterr().err
    assert (EDITED if is_edited else GUILTY) in report and "abs" not in report


def test_a_line_that_pytest_has_rewritten_is_quoted_even_after_reading_an_older_run(capfd):
    assert list(st.load(ROOT / "tests/fixtures/version1.trace"))
    with st.simple_trace(nan=True):
        assert torch.ones(1).neg().sqrt().item() != 0
    assert "assert torch.ones(1).neg().sqrt()" in capfd.readouterr().err
