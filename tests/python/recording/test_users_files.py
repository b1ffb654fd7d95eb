"""The user's disk and files come first."""

import json
import os
import subprocess
import textwrap
from pathlib import Path

import pytest
import torch
import torch_simple_trace as st
from harness import command, findings, interpreter, messages, python, run

TRACE = """
    import sys, torch, torch_simple_trace as st
    with st.simple_trace(output=sys.argv[1]):
        torch.ones(1)
"""


def names_in(folder="."):
    return [path.name for path in Path(folder).iterdir()]


def on_a_small_disk(size, shell_script):
    """Runs it with `disk/` as a file system of that size, and leaves a copy of that in `copy/`."""
    Path("disk").mkdir()
    mount = f"mount -t tmpfs -o size={size} tmpfs disk"
    if subprocess.run(["unshare", "-rm", "sh", "-c", mount], capture_output=True).returncode != 0:
        pytest.skip("this needs a private mount namespace")
    script = f"{mount}\n{shell_script}\ncp -a disk copy"
    return run("unshare", "-rm", "sh", "-ec", script, env={"PYTHON": interpreter(None)})


def test_recordings_and_text_traces_leave_room_for_the_programs_own_files():
    Path("train.py").write_text(
        textwrap.dedent("""
        import os, torch, torch_simple_trace as st
        def job(output, ranks):
            for rank in range(ranks):
                if os.fork() == 0:
                    if ranks > 1:
                        os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks))
                    with st.simple_trace(norms=True, output=output):
                        x = -torch.ones(1)
                        for _ in range(30_000):
                            x.neg()
                        x.log().item()
                    os._exit(0)
            assert all(os.wait()[1] == 0 for _ in range(ranks))
            torch.save(torch.ones(2**16), "disk/model.pt")  # an eighth of the disk
            os.remove("disk/model.pt")
        for output, ranks, restarts in ("run.txt", 1, 2), ("job.trace", 6, 1), ("run.trace", 1, 6):
            os.system("rm -f disk/*")
            for _ in range(restarts):
                job("disk/" + output, ranks)
            os.system(f"cp -a disk {output.replace('.', '_')}")
        """)
    )
    done = on_a_small_disk("2m", "$PYTHON train.py")
    assert "dropped its oldest calls to leave room" in done.stderr
    assert "and leave room for the program's files" in done.stderr
    verdict = json.loads(command("nan", "job_trace", "--json", check=False).stdout)
    assert verdict["origin"]["op"] == "aten::log", "the newest calls are kept"
    assert "to leave room on the disk" in verdict["incomplete"]


def test_a_recording_keeps_its_newest_calls_under_a_quota():
    done = python(
        """
        import resource, torch, torch_simple_trace as st
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_500_000, 1_500_000))
        x = -torch.ones(1)
        with st.simple_trace(norms=True, output="run.trace"):
            for _ in range(60_000):
                x.neg()
            x.log().item()
        """,
        warm="torch",
    )
    assert len(messages(done)) == 1 and Path("run.trace").stat().st_size < 750_000
    assert findings("run.trace")[0]["at"]["op"] == "aten::log"


@pytest.mark.quick
@pytest.mark.parametrize("name", ["results.log", "other.trace"])
def test_a_file_that_the_tracer_did_not_write_is_refused(name):
    Path(name).write_text("[1] accuracy 0.9\n")
    with pytest.raises(ValueError, match="holds something other than a trace"):
        st.enable_simple_trace(output=name)
    assert names_in() == [name] and Path(name).read_text() == "[1] accuracy 0.9\n"


def test_an_empty_file_is_used_where_it_is():
    with Path("run.trace").open("wb") as made, st.simple_trace(output="run.trace"):
        torch.ones(1)
        assert os.fstat(made.fileno()).st_size > 0
    assert names_in() == ["run.trace"] and list(st.load("run.trace"))


def test_restarts_spare_the_users_files_with_the_tracers_names():
    theirs = ["run.txt.old", "run.txt.20200101-000000.old", "run.7.txt", "run.rank0.txt"]
    for name in theirs:
        Path(name).write_text(name)
    for _ in range(8):
        python(TRACE, "run.txt", warm="torch")
    done = python(TRACE, "run.txt", warm="torch", env={"RANK": "0", "WORLD_SIZE": "2"}, check=False)
    assert "other than a trace" in done.stderr
    assert [Path(name).read_text() for name in theirs] == theirs
    assert len(names_in()) <= len(theirs) + 7


def test_a_trace_to_which_the_program_has_added_is_neither_moved_nor_deleted():
    python(
        TRACE.replace("torch.ones(1)", "[torch.ones(1) for _ in range(6000)]"),
        "run.txt",
        warm="torch",
    )
    with Path("run.txt").open("a") as log:
        print("accuracy 0.9", file=log)
    for _ in range(7):
        assert "pid in its name" in python(TRACE, "run.txt", warm="torch").stderr
    assert Path("run.txt").read_text().endswith("accuracy 0.9\n")


@pytest.mark.parametrize("target", ["big/run.trace", "big/new/data.bin"])
def test_a_recording_is_written_and_read_through_a_link(target):
    Path("work").mkdir()
    Path("work/run.trace").symlink_to(f"../{target}")
    python(TRACE, "work/run.trace", warm="torch")
    crash = TRACE.replace("torch.ones(1)", "torch.ones(1), __import__('os').abort()")
    python(crash, "work/run.trace", warm="torch", check=False)
    assert names_in("work") == ["run.trace"] and Path("work/run.trace").is_symlink()
    assert Path(f"{target}.old").is_file()
    for path in "work", "work/run.trace":
        assert "SIGABRT" in findings(path)[0]["message"]


def test_a_ranks_own_name_may_be_a_link_too():
    Path("big").mkdir()
    Path("run.rank0.trace").symlink_to("big/run.rank0.trace")
    python(TRACE, "run.trace", warm="torch", env={"RANK": "0", "WORLD_SIZE": "2"})
    assert Path("run.rank0.trace").is_symlink() and list(st.load("big/run.rank0.trace"))
