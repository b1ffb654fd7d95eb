"""A folder that restarts, ranks and workers have written to, read as one job."""

import json
import shutil
import signal
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch_simple_trace as st
from harness import CPP_BUILD, command, is_all_clear, line_of, messages, python, run, torchrun

LATE_RANKS = """
    import os, sys, torch, torch.distributed as dist

    class Data(torch.utils.data.Dataset):
        def __len__(self): return 2
        def __getitem__(self, i): return torch.ones(2).cos()

    def work(rank, folder, scale):
        import torch_simple_trace as st
        st.enable_simple_trace(output=f"{folder}/run.trace", nan=True, hashes=True)
        bias = torch.full((2,), 1.0 - rank * scale).log()  # the origin
        store = f"file://{os.getcwd()}/{folder}.store"
        dist.init_process_group("gloo", store, rank=rank, world_size=2)
        loader = torch.utils.data.DataLoader(Data(), num_workers=2, multiprocessing_context="fork")
        for _ in range(6):
            for batch in loader:
                total = batch + bias
        dist.all_reduce(total)
        total.sum().item()
        dist.destroy_process_group()

    for folder, scale in ("good", 0.5), ("bad", 1.0):
        os.mkdir(folder)
        torch.multiprocessing.start_processes(work, (folder, scale), nprocs=2, start_method="fork")
"""


@pytest.mark.quick
def test_every_command_reads_ranks_that_were_known_late_and_their_workers():
    live = python(LATE_RANKS, env={"GLOO_SOCKET_IFNAME": "lo"}, warm="torch")
    origin = line_of("# the origin", "script.py")
    assert "Inf was made by aten::log" in live.stderr
    assert len(list(Path("bad").iterdir())) <= 2 * 11 and not Path("bad/run.trace").exists()

    calls = list(st.load("bad"))
    assert Counter(c["rank"] for c in calls if c["op"] == "aten::cos") == {0: 12, 1: 12}
    assert [c["rank"] for c in st.load("bad/run.rank1.trace") if c["op"] == "aten::log"] == [1]
    assert len(command("export", "bad").stdout.splitlines()) == len(calls)
    assert command("summary", "bad").stdout.startswith(f"{len(calls)} ops")
    assert command("show", "bad", "--op", "cos", "--rank", "1").stdout.count("Call into") == 12

    found = json.loads(command("nan", "bad", "--json", check=False).stdout)
    assert (found["origin"]["rank"], found["origin"]["line"], found["others"]) == (1, origin, [])
    assert is_all_clear("nan", "good")
    parted = json.loads(command("diff", "good", "bad", "--json", check=False).stdout)
    assert [parted["first_difference"]["b"][key] for key in ("rank", "line")] == [1, origin]
    assert command("diff", "good", "good").stdout.startswith("No difference")
    assert command("diff", "bad").stdout.startswith("The 2 ranks agree on their collectives")
    for folders, difference in (["bad"], False), (["good", "bad"], True):
        command("report", *folders, "-o", "page.html")
        page = Path("page.html").read_text()
        assert "Inf was made by aten::log" in page and ("First difference" in page) == difference

    Path("good/run.rank1.trace").unlink()
    missing = "the recording of rank 1 is missing"
    said = command("nan", "good", check=False).stdout
    assert said.startswith("Incomplete") and missing in said
    assert missing in command("nan", "good/run.rank0.trace").stdout
    assert missing in command("summary", "good").stdout
    assert missing in command("show", "good", "--open").stderr
    with pytest.warns(UserWarning, match=missing):
        list(st.load("good"))
    Path("other node").mkdir()
    shutil.move("bad/run.rank1.trace", "other node")
    assert "made by aten::log" in command("nan", "bad", "other node", check=False).stdout


def test_a_launcher_with_a_rank_takes_no_ranks_file_and_restarts_are_runs():
    Path("job.py").write_text("""
import os, torch
torch.ones(2).neg()
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    open("began" + os.environ["RANK"], "w").close()
    while not (os.path.exists("began0") and os.path.exists("began1")):
        pass
    os.abort()
""")
    pod = {"RANK": "0", "WORLD_SIZE": "2"}
    torchrun("--max-restarts=1", "job.py", trace="output=run.trace", env=pod, warm="torch")
    assert {path.name for path in Path().glob("run*")} == {
        f"run.rank{rank}.trace{old}" for rank in (0, 1) for old in ("", ".old")
    }
    summary = command("summary", ".").stdout
    assert "from 2 recordings" in summary and "missing" not in summary
    assert summary.count("an earlier run crashed") == 1 and ".trace.old' and 1 more" in summary


def test_a_supervisor_that_imports_torch_keeps_the_first_crash_and_few_runs():
    program = CPP_BUILD / "tests/cpp/unaware_program"
    done = python(
        f"""
        import subprocess, torch
        print(subprocess.run(["{program}", "no number"]).returncode)
        for _ in range(7):
            subprocess.run(["{program}"], check=True)
        """,
        trace="output=run.trace",
        warm="torch",
    )
    assert int(done.stdout) == -signal.SIGABRT and messages(done) == []
    assert len(list(Path().glob("run*"))) == 6
    assert command("summary", ".").stdout.count("an earlier run crashed") == 1


def test_ctrl_c_inside_a_block_is_no_clean_ending():
    done = run(
        sys.executable,
        "-c",
        "import torch, torch_simple_trace as st\n"
        "with st.simple_trace(output='run.trace'): torch.ones(1); raise KeyboardInterrupt",
        check=False,
    )
    assert done.returncode == -signal.SIGINT
    assert "this run exited with status 130" in command("summary", ".").stdout


def test_becoming_another_program_is_no_crash_but_a_crash_after_a_failed_attempt_is():
    program = str(CPP_BUILD / "tests/cpp/unaware_program").encode()
    done = python(
        f"""
        import ctypes, os, torch, torch_simple_trace as st

        def ends(folder, ending):
            os.mkdir(folder)
            if os.fork() == 0:
                st.enable_simple_trace(output=f"{{folder}}/run.trace")
                torch.ones(1)
                try:
                    ending()
                finally:
                    os.kill(os.getpid(), 9)
            print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)

        def go_on_in_cpp():
            os.environ["SIMPLE_TRACE"] = "output=traced/run.trace"
            ctypes.CDLL(None).execl({program}, {program}, None)

        with st.simple_trace(output=os.devnull):
            assert os.execve in os.supports_fd
        ends("plain", lambda: os.execlp("true", "true"))
        ends("traced", go_on_in_cpp)
        ends("failed", lambda: os.execve("/no/such/program", ["program"], {{}}))
        """,
        warm="torch",
    )
    assert done.stdout.split()[-2:] == ["0", "-9"]
    assert "crashed" not in command("summary", "plain").stdout
    said = command("summary", "traced").stdout
    assert "newest of 2 runs" in said and "crashed" not in said
    assert "this run crashed" in command("summary", "failed").stdout
