"""Recordings: what survives, and what the command makes of them."""

import json
import os
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch_simple_trace as st
from harness import (
    CPP_BUILD,
    PROGRAMS,
    ROOT,
    command,
    enclosing,
    findings,
    interpreter,
    line_of,
    long_limit,
    messages,
    parse,
    python,
    python_file,
    python_with_late_device,
    run,
)
from torch import nn

DYING = """
    import ctypes, os, signal, sys, time, torch
    library = torch.library.Library("test", "DEF")
    library.define("die(Tensor x) -> ()")
    library.impl("die", lambda x: exec(sys.argv[1]), "CPU")
    x = torch.ones(3)
    for _ in range(40000):
        x.neg()
    torch.ops.test.die(x)
"""


def training_step():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.GELU("tanh"), nn.Linear(8, 1))
    model(torch.randn(3, 4)).sum().backward()
    torch.optim.AdamW(model.parameters(), foreach=True).step()
    with pytest.raises(RuntimeError):
        model(torch.ones(2, 5))  # the wrong width


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


@pytest.mark.quick
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"norms": True, "hashes": True, "where": True},
        {"shapes": True, "skip": "views", "depth": 2, "format": "ipex"},
        {"op": "aten::*mm", "module": "*.3", "phase": "backward"},
    ],
)
def test_show_prints_what_live_tracing_would_have(options):
    training_step()
    recording = {"norms": True, "hashes": True, "output": "run.trace"}
    for given in recording, options | {"output": "live.txt"}:
        with st.simple_trace(**given):
            training_step()
    flags = [f"--{k}" if v is True else f"--{k}={v}" for k, v in options.items()]
    assert command("show", "run.trace", *flags).stdout == Path("live.txt").read_text()
    tail = command("show", "run.trace", *flags, "--tail", 3).stdout
    assert tail.splitlines() == Path("live.txt").read_text().splitlines()[-3:]


@pytest.mark.parametrize("death", ["os.kill(os.getpid(), 9)", "ctypes.string_at(1)", "os.abort()"])
def test_every_op_entered_survives_the_process(death):
    assert python(DYING, death, trace="output=run.trace", check=False, warm="torch").returncode < 0
    done = command("show", "run.trace", "--depth", 1)
    calls = parse(done.stdout, filtered=True, finished=False)
    assert [call.op for call in calls] == ["aten::ones", *["aten::neg"] * 40000, "test::die"]
    assert calls[-1].results is None and done.stderr == ""


@pytest.mark.quick
def test_a_hung_process_can_be_read():
    python(DYING, "pass", warm="torch")
    environment = os.environ | {"SIMPLE_TRACE": "output=run.trace,keep=64KB"}
    hang = [interpreter("torch"), "script.py", "print(flush=True); time.sleep(600)"]
    with subprocess.Popen(hang, env=environment, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            shown = command("show", "run.trace", "--open").stdout
        finally:
            process.kill()
    assert re.fullmatch(r".* test::die .* at=\S+script.py:9 \| unfinished, began \S+s ago\n", shown)


@long_limit
def test_distilgpt2_killed_in_mid_step():
    environment = os.environ | {"SIMPLE_TRACE": "output=run.trace"}
    script = [interpreter("models"), PROGRAMS / "train_forever.py"]
    with subprocess.Popen(script, env=environment, stdout=subprocess.PIPE) as process:
        pid = int(process.stdout.readline().split()[0])  # a warm script's is not process.pid
        try:
            for _ in range(500):
                os.kill(pid, signal.SIGSTOP)
                if "module=GPT2LMHeadModel." in running_op():
                    break
                os.kill(pid, signal.SIGCONT)
                time.sleep(0.03)
        finally:
            os.kill(pid, signal.SIGKILL)
    assert re.search(
        r"module=GPT2LMHeadModel\.\S+ .*at=\S+\.py:\d+ caller=\S+forever.py", running_op()
    )
    summary = command("summary", "run.trace", "--by", "module").stdout
    assert summary.startswith("Never returned: aten::")
    heaviest = re.findall(r"^ +\d+ .*s  (GPT2\S+)$", summary, re.MULTILINE)[0]
    assert heaviest in ("GPT2LMHeadModel.lm_head", "GPT2LMHeadModel.transformer.wte")
    timeline = strict_json(command("export", "run.trace", "--format", "perfetto").stdout)
    assert list(enclosing(timeline["traceEvents"]))


def running_op():
    lines = command("show", "run.trace", "--open").stdout.splitlines()
    return next((line for line in lines if "unfinished" in line), "")


@pytest.mark.quick
def test_keep_bounds_the_file_and_keeps_the_newest_ops_whole(recorded):
    model, x = nn.Sequential(nn.Tanh()), torch.ones(2)
    with recorded(keep="128 kb") as calls, ThreadPoolExecutor(1) as idle:
        idle.submit(x.exp).result()
        for _ in range(50_000):
            model(x)
    assert Path("run.trace").stat().st_size <= 128 * 1024
    assert calls[0]["op"] == "aten::exp" and 4000 < len(calls) < 50_000
    assert [call["index"] for call in calls[1:]] == list(range(50_001 - len(calls), 50_000))
    assert {call["module"] for call in calls[1:]} == {"Sequential.0"}


def test_enabling_again_appends_without_waste():
    for _ in range(200):
        with st.simple_trace(output="run.trace"):
            torch.empty(1)
    assert [call["index"] for call in st.load("run.trace")] == list(range(200))
    assert Path("run.trace").stat().st_size < 200_000


def test_threads_are_in_call_order_even_without_timing(recorded):
    x = torch.ones(2)
    with recorded(timing=False, where=False) as calls, ThreadPoolExecutor(1) as other:
        for _ in range(20):
            other.submit(x.sin).result()
            x.cos()
    assert [call["op"] for call in calls] == ["aten::sin", "aten::cos"] * 20
    assert {(call["duration_ns"], call["phase"], call["line"]) for call in calls} == {(None,) * 3}


def test_a_forked_child_has_its_own_recording():
    done = python(
        """
        import os, sys, torch
        torch.empty(1)
        if child := os.fork():
            os.wait()
            print(child)
        torch.ones(2).sin() if child else torch.ones(2).cos()
        """,
        trace="output=run.trace",
    )
    assert [call["op"] for call in st.load("run.trace")][-1] == "aten::sin"
    child = list(st.load(f"run.{int(done.stdout)}.trace"))
    assert (child[0]["op"], child[0]["index"], child[-1]["op"]) == ("aten::ones", 0, "aten::cos")


@pytest.mark.quick
def test_json_lines_have_the_documented_fields(recorded):
    name = 'Ünï"code\\\n</script>'
    weight = torch.tensor([3.0, 4.0])
    before = time.time_ns()
    with recorded(norms=True, hashes=True) as calls, torch.profiler.record_function(name):
        weight.mul(float("inf"))  # exported
    lines = command("export", "run.trace", "--format", "JSONL").stdout.splitlines()
    assert [strict_json(line) for line in lines] == calls
    call = next(call for call in calls if call["op"] == "aten::mul.Tensor")
    documented = (ROOT / "docs/command.md").read_text().split("## A call")[1].split("\n## ")[0]
    assert all(f"`{key}`" in documented for key in [*call, *call["outputs"][0]])
    assert (call["label"], call["line"]) == (name, line_of("# exported", __file__))
    assert abs(call["time_ns"] - before) < 10**10 and call["returned"] and call["error"] is None
    assert call["inputs"][0]["norm"] == 5 and call["inputs"][1] == "inf"
    assert re.fullmatch("[0-9a-f]{16}", call["outputs"][0].pop("hash"))
    assert call["outputs"][0].pop("id") > 0
    assert call["outputs"] == [
        {"dtype": "float32", "shape": [2], "device": "cpu", "norm": 0, "nan": 0, "posinf": 2}
        | {"neginf": 0, "min": None, "max": None, "mean": None, "nonfinite_box": [[0, 1]]}
    ]


@pytest.mark.quick
def test_summary_leads_with_the_op_that_raised(recorded):
    with recorded() as calls:
        training_step()
    summary = command("summary", "run.trace", "--top", 0).stdout
    report = summary.split("\n\n")[0]
    assert re.match(r"Raised: aten::addmm \(#\d+\), called through aten::linear", report)
    for part in "mat1: f32[2,5]@cpu", "Sequential.0", "# the wrong width", "cannot be multiplied":
        assert part in report
    counts = {op: int(n) for n, op in re.findall(r"^ +(\d+) +\S+s +\S+s  (\S+)$", summary, re.M)}
    assert sum(counts.values()) == len(calls) and counts["aten::addmm"] == 3


def test_summary_says_which_table_an_index_overran():
    script = PROGRAMS / "sentence_encoder_index_error.py"
    assert python_file(script, trace="output=run.trace", check=False, warm="torch").returncode == 1
    report = command("summary", "run.trace").stdout.split("\n\n")[0]
    for part in "aten::embedding", "0.tables.position", f":{line_of('# raises', script)}\n":
        assert part in report


def test_summary_splits_total_and_self_time(recorded, op_library):
    library = op_library("recording_test")
    library.define("nap(int levels) -> ()")

    def nap(levels):
        time.sleep(0.01)
        if levels > 1:
            torch.ops.recording_test.nap(levels - 1)
            torch.ones(300, 300).exp()

    library.impl("nap", nap, "CompositeExplicitAutograd")
    with recorded() as calls:
        torch.ops.recording_test.nap(2)
    row = re.search(r"2 +(\S+)ms +(\S+)ms  recording_test", command("summary", "run.trace").stdout)
    others = sum(c["duration_ns"] for c in calls if c["depth"] == 1 and c["op"].startswith("aten"))
    assert float(row[1]) == pytest.approx(calls[0]["duration_ns"] / 1e6, abs=0.01)
    assert float(row[2]) == pytest.approx((calls[0]["duration_ns"] - others) / 1e6, abs=0.01)


def test_on_a_device_statistics_come_late_and_traffic_is_listed():
    python_with_late_device(
        """
        x = torch.ones(2, 2).to("late")
        with st.simple_trace(output="run.trace", norms=True):
            for _ in range(500):
                x = x.add(1)
            assert backend.late_waits() == 0
            x.trace()
            x.sum().item()
            x.neg()
    """,
        warm=None,
    )  # so that a process that has used a device exits in the ordinary way
    calls = [call for call in st.load("run.trace") if call["depth"] == 0]
    assert [call["outputs"][0]["max"] for call in calls[:500]] == list(range(2, 502))
    assert (calls[0]["inputs"][0]["norm"], calls[-1]["outputs"][0]["min"]) == (2, -501)
    summary = command("summary", "run.trace").stdout
    assert re.search(r"Syncs.*\n +1  aten::item on late:0  \S+script.py:9\n", summary)
    assert re.search(r" 1  late:0 -> cpu  \S+script.py:8\n", summary)
    assert re.search(r"Fallbacks.*\n +1  aten::trace  \S+script.py:8\n", summary)


def test_a_disk_with_no_room_for_another_block_leaves_what_was_written():
    program = CPP_BUILD / "tests/cpp/unaware_program"
    done = run("bash", "-c", f'ulimit -f 300; "{program}" 200000', trace="output=run.trace")
    assert len(messages(done)) == 1 and done.stderr.endswith("\nfinished\n")
    assert (
        10_000 < int(re.search(r"(\d+) ops", command("summary", "run.trace").stdout)[1]) < 200_000
    )
    verdict = command("check", "run.trace", check=False)
    assert verdict.returncode == 3 and "stopped before the program did" in verdict.stdout


@pytest.mark.quick
def test_other_files_are_called_what_they_are(recorded):
    with st.simple_trace(output="text.txt"):
        torch.ones(1)
    with recorded():
        torch.ones(1)
    whole = Path("run.trace").read_bytes()
    Path("newer").write_bytes(whole[:8] + b"\x63" + whole[9:])
    Path("photo").write_bytes(b"\x89PNG\r\n" + bytes(99))
    expected = {"text.txt": "text trace", "newer": "newer format", "photo": "is not a recording"}
    for name, message in expected.items():
        done = command("summary", name, check=False)
        assert done.returncode == 2 and message in done.stderr
        with pytest.raises(ValueError, match=message):
            st.load(name)
    assert command("show", "absent", check=False).returncode == 2
    assert command("export", "run.trace", "-o", "run.trace", check=False).returncode == 2
    assert command("export", "run.trace", "-o", "/dev/full", check=False).returncode == 2
    Path("cut").write_bytes(whole[:-12])
    with pytest.warns(UserWarning, match="cut short"):
        assert len(list(st.load("cut"))) == 3


@pytest.mark.quick
@pytest.mark.parametrize(
    "version",
    [
        "version1",
        "version2",
        "version2_failed",
        "version2_boxes",
        "version3",
        "version3_partial",
        "version4",
        "version5",
        "version6",
    ],
)
def test_every_released_format_still_reads(version):
    fixtures = ROOT / "tests/fixtures"
    expected = map(json.loads, (fixtures / f"{version}.jsonl").read_text().splitlines())
    for call, then in zip(st.load(fixtures / f"{version}.trace"), expected, strict=True):
        now = json.loads(
            json.dumps(call), object_hook=without_id if version != "version6" else None
        )
        assert {key: now[key] for key in then} == then


def without_id(fields):
    return {name: value for name, value in fields.items() if name != "id"}


def test_a_released_recording_still_says_what_ended_its_program():
    [found] = findings(ROOT / "tests/fixtures/version2_failed.trace")
    assert found["certain"] and found["parameters"] == ["Linear.weight"]
    assert [call["line"] for call in [found["at"], *found["related"]]] == [6, 9, 10]


def test_a_file_that_is_rewritten_after_tracing_is_left_alone():
    python(
        """
        import concurrent.futures, pathlib, torch, torch_simple_trace as st

        idle = concurrent.futures.ThreadPoolExecutor(1)
        for number, contents in enumerate([b"", b"x" * 600_000]):
            path = pathlib.Path(f"{number}.trace")
            with st.simple_trace(output=path):
                idle.submit(torch.ones, 2).result()
            path.write_bytes(contents)
            idle.submit(torch.ones, 2).result()  # only now does the thread close its block
            assert path.read_bytes() == contents
    """,
        warm="torch",
    )
