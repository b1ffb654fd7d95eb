"""The program, its files and its signal handlers come to no harm."""

import signal
import sys
from pathlib import Path

import pytest
import torch
import torch_simple_trace as st
from harness import (
    CPP_BUILD,
    ROOT,
    SWEEPS,
    command,
    long_limit,
    messages,
    names,
    parse,
    python,
    run,
    sampled,
)
from torch import nn

CPP_PROGRAM = CPP_BUILD / "tests/cpp/unaware_program"
POOR_FILE_SYSTEM = str(CPP_BUILD / "tests/cpp/libpoor_file_system.so")


def test_a_file_opened_before_torch_does_not_become_a_closed_stdout():
    program = """
import ctypes
libc = ctypes.CDLL(None)
assert libc.creat(b"metrics.csv", 0o600) == 1
import torch
torch.ones(2).sum()
"""
    done = run("bash", "-c", '"$@" >&-', "-", sys.executable, "-c", program, trace="1")
    assert Path("metrics.csv").read_text() == ""
    assert len(messages(done)) == 1 and "closed" in done.stderr


@pytest.mark.quick
def test_a_redirection_is_followed_but_a_file_that_took_the_number_is_not():
    done = python(
        """
        import ctypes, os, pickle, torch
        x = torch.empty(1)
        with open("log", "w") as log:
            os.dup2(log.fileno(), 1)
        x.neg()
        os.close(1)
        assert ctypes.CDLL(None).creat(b"checkpoint", 0o600) == 1
        x.cos()
        assert pickle.loads(pickle.dumps(os._exit)) is os._exit
        """,
        trace="1",
        warm="torch",
    )
    assert names(parse(done.stdout)) == ["aten::empty.memory_format"]
    assert names(parse(Path("log").read_text(), filtered=True)) == ["aten::neg"]
    assert Path("checkpoint").read_text() == "" and len(messages(done)) == 1


def test_faulthandler_reports_the_programs_faults_and_none_of_the_tracers():
    done = python(
        """
        import ctypes, faulthandler, mmap, os, torch, torch_simple_trace as st
        x = torch.ones(2)
        faulthandler.enable()
        torch.save(
            {
                "dense": torch.randn(1000, 1000),
                "quantized": torch.quantize_per_tensor(torch.randn(99999), 1, 0, torch.qint8),
            },
            "c.pt",
        )
        old = torch.load("c.pt", mmap=True)
        torch.save({}, "c.pt")
        pages = mmap.mmap(-1, 4096)
        old["unmapped"] = torch.frombuffer(pages, dtype=torch.uint8)
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(old["unmapped"].data_ptr()), 4096, 0)
        assert torch.set_flush_denormal(True)
        with torch.profiler.record_function("gone"):
            views = [tensor.detach() for tensor in old.values()]
        assert torch.tensor(1e-30) * 1e-10 == 0
        calls = [call for call in st.load("run.trace") if call["label"] == "gone"]
        print([call["outputs"][0].get("norm") for call in calls if call["op"] == "aten::detach"])

        faulthandler.disable()
        faulthandler.enable()
        os.truncate("run.trace", 0)
        print(x.neg().tolist(), flush=True)
        old["dense"][-1, -1].item()  # the program's own fault
        """,
        trace="norms,output=run.trace",
        check=False,
        warm="torch",
    )
    assert done.stdout == "[None, None, None]\n[-1.0, -1.0]\n" and done.returncode == -signal.SIGBUS
    gone, stopped = messages(done)
    assert "memory is no longer there" in gone and "was cut or rewritten" in stopped
    assert done.stderr.count("Fatal Python error: Bus error") == 1
    assert done.stderr.index("was cut") < done.stderr.index("Fatal Python error")


@pytest.mark.parametrize(
    "lacks",
    sampled(["fallocate", "mappings", "fallocate mappings locks"], ci=["fallocate mappings locks"]),
)
def test_a_poor_file_system_still_records(lacks):
    poor = {"LD_PRELOAD": POOR_FILE_SYSTEM, "LACKS": lacks}
    for name, keep in ("all", ""), ("newest", ",keep=64KB"):
        done = run(CPP_PROGRAM, 40_000, trace=f"output={name}.trace{keep}", env=poor)
        assert done.stderr == "finished\n"
        indexes = [call["index"] for call in st.load(f"{name}.trace")]
        assert indexes == list(range(indexes[0], 40_003)) and (indexes[0] > 0) == bool(keep)
    # A call takes at least two bytes, however fast the machine is.
    limited = f'ulimit -f 600; "{CPP_PROGRAM}" 400000'
    done = run("bash", "-c", limited, trace="output=f.trace", env=poor)
    assert "dropped its oldest calls" in done.stderr and done.stderr.endswith("\nfinished\n")


def test_without_mappings_or_locks_a_living_writer_is_spared_and_a_kill_loses_nothing():
    python(
        f"""
        import os, subprocess, torch, torch_simple_trace as st
        if (pid := os.fork()) == 0:
            st.enable_simple_trace(output="run.trace")
            torch.empty(1).neg()
            other = os.environ | {{"SIMPLE_TRACE": "output=run.trace", "SIMPLE_TRACE_OWNERS": ""}}
            subprocess.run(["{CPP_PROGRAM}"], env=other, check=True)
            os.kill(os.getpid(), 9)
        os.wait()
        """,
        env={"LD_PRELOAD": POOR_FILE_SYSTEM, "LACKS": "mappings locks"},
    )
    assert [call["op"] for call in st.load("run.trace")][-1] == "aten::neg"
    assert len(list(Path().glob("run.[0-9]*.trace"))) == 1


@pytest.mark.quick
def test_a_failed_export_names_its_cause_and_exits_with_2():
    recording = ROOT / "tests/fixtures/version1.trace"
    for words in ("export",), ("export", "--format=perfetto"), ("report",):
        for target, cause in ("missing/x", "No such file"), ("/dev/full", "No space left"):
            done = command(*words, recording, "-o", target, check=False)
            assert done.returncode == 2 and cause in done.stderr
    export = f'"{sys.prefix}/bin/simple-trace" export "{recording}"'
    for line in f"{export} >&-", f"ulimit -f 1; {export} -o cut":
        assert run("bash", "-c", line, check=False).returncode == 2


@pytest.mark.quick
def test_a_compressed_recording_is_called_that():
    run("bash", "-c", f'gzip -c "{ROOT}/tests/fixtures/version1.trace" > run.trace.gz')
    for path in "run.trace.gz", ".":
        done = command("summary", path, check=False)
        assert done.returncode == 2 and "gunzip" in done.stderr


def test_a_filter_that_matched_nothing_says_so_at_exit():
    def said(options):
        return messages(run(CPP_PROGRAM, trace=options))

    assert said("op=torch.ops.aten.neg.default,ones") == []
    assert [line.split(" matched")[0] for line in said("op=neg,nge,module=h")] == [
        "simple-trace: op='nge'",
        "simple-trace: module='h'",
    ]
    assert "steps=5 matched nothing" in said("steps=5")[0]
    assert "counts as rank 0" in said("rank=1")[0]
    run(CPP_PROGRAM, trace="output='~/a, b.trace'", env={"HOME": str(Path.cwd())})
    assert "op='mm' matched" in command("show", "a, b.trace", "--op", "neg,mm").stderr


@pytest.mark.quick
def test_a_module_that_moves_or_arrives_late_gets_its_present_path(recorded):
    model = nn.Sequential(nn.ModuleList([nn.ReLU(), nn.Tanh(), nn.Sigmoid()]))
    layers = model[0]
    model.forward = lambda x, which: layers[which](x)
    with recorded() as calls:
        model(torch.ones(1), 0)
        del layers[1]
        layers.append(nn.SiLU())
        model(torch.ones(1), 1)
        model(torch.ones(1), 2)
    paths = {call["op"]: call["module"] for call in calls}
    assert (paths["aten::sigmoid"], paths["aten::silu"]) == ("Sequential.0.1", "Sequential.0.2")


def test_a_search_with_too_many_tensors_blames_no_wrong_line(capfd):
    many = [torch.zeros(2)] * 100
    with st.simple_trace(nan=True):
        oldest = many[0] / 0
        kept = [torch._foreach_log([oldest] * 100) for _ in range(1100)]
        forgotten = (many[0] - 1).sqrt()
        kept += [torch._foreach_log(many) for _ in range(1000)]
        forgotten.sum().item()
    said = capfd.readouterr().err
    assert "NaN of unknown origin was found by aten::sum" in said and "loaded" not in said


def test_a_search_with_too_many_tensors_keeps_the_oldest_origin(capfd):
    zero, many = torch.zeros(1), [torch.ones(1)] * 100
    with st.simple_trace(nan=True):
        bad = zero / zero
        kept = [torch._foreach_add(many, float("nan")) for _ in range(2100)]
        (bad + 1).item()
    assert len(kept) == 2100 and "made by aten::div" in capfd.readouterr().err


MEMORY_TRIALS = "evaluated_code labels new_masks many_parameters wide_module"
HARM_TRIALS = "early_forks forks cuts full_disk"


@long_limit
@pytest.mark.parametrize("scale", sampled([0.02, 0.1], ci=[0.02]))
@pytest.mark.parametrize("trials", [MEMORY_TRIALS, HARM_TRIALS], ids=["memory", "harm"])
def test_a_sample_of_the_stress_trials(trials, scale):
    done = run(sys.executable, SWEEPS / "stress.py", "--scale", scale, *trials.split())
    assert [line.split(":")[0] for line in done.stdout.splitlines()] == trials.split()
