"""`check` on a job of two nodes that restarts, and on a thousand ranks."""

import os
import resource
import socket
import subprocess
import time
from pathlib import Path

import pytest
from harness import (
    PROGRAMS,
    SWEEPS,
    command,
    eventually,
    findings,
    interpreter,
    line_of,
    python_file,
    running_ranks,
    sampled,
)

SCRIPT = PROGRAMS / "job_with_a_fault.py"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
RANKS = 1024
SCREEN = 60


def line(mark):
    return line_of(f"# {mark}", SCRIPT)


def test_two_nodes_restart_into_one_folder_and_each_attempt_has_its_rank_at_fault():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = (
        "-m torch.distributed.run --nnodes 2 --nproc-per-node 2 --max-restarts 3 --rdzv-id job "
        f"--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{port} --local-addr 127.0.0.1"
    )
    variables = {"SIMPLE_TRACE": "norms,output=run.trace", "PYTHON_EXEC": interpreter("compiler")}
    nodes = [
        subprocess.Popen(
            [
                interpreter("compiler"),
                *launcher.split(),
                f"--rdzv-conf=is_host={is_host}",
                SCRIPT,
                "restart",
                "6",
            ],
            env=os.environ | LOOPBACK | variables,
        )
        for is_host in (1, 0)
    ]
    try:
        assert [node.wait() for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    found = [one for one in findings(".") if one["certain"]]
    assert [
        (one["rule"], one["at"]["rank"], one["at"]["line"], "earlier_run" in one) for one in found
    ] == [
        ("nan", 1, line("the NaN"), False),
        ("error", 3, line("the error"), True),
    ]
    assert "missing" not in command("check", ".", check=False).stdout


def is_stuck_in_step_2(found):
    return any(
        one["rule"] in ("hang", "collective") and one["at"] and one["at"]["step"] == 2
        for one in found
    )


def record_two_ranks(fault):
    Path("real").mkdir()
    words = interpreter("compiler"), SCRIPT, fault, "13" if fault == "broadcast" else "5"
    with running_ranks(
        *words, ranks=2, options=",norms,keep=4MB", folder="real", env=LOOPBACK
    ) as ranks:
        if fault in ("hang", "mismatch"):
            eventually(is_stuck_in_step_2, lambda: findings("real"))
            time.sleep(2)
        else:
            for rank in ranks:
                rank.wait()


def check_many_ranks(fault):
    """The findings, after checking that few files are open and that the report fits a screen."""
    record_two_ranks(fault)
    python_file(SWEEPS / "multiply_ranks.py", "real", "job", f"--ranks={RANKS}", "--odd=617")
    most_files = len(os.sched_getaffinity(0)) + 16
    done = command(
        *("check", "job"),
        check=False,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files)),
    )
    assert done.stderr == "" and len(done.stdout.splitlines()) < SCREEN, done.stdout[:5000]
    assert max(map(len, done.stdout.splitlines())) < 400
    return findings("job")


@pytest.mark.parametrize(
    ("fault", "rule", "says"),
    sampled(
        [
            ("nan", "nan", "rank     617\n"),
            ("error", "error", "rank     617\n"),
            ("hang", "hang", "ranks 0-616, 618-1023 waited for rank 617"),
            ("mismatch", "collective", "rank 617 called c10d::barrier"),
            ("drift", "ranks_differ", "on rank 0 and rank 617"),
        ],
        ci=["hang"],
    ),
)
def test_one_rank_in_a_thousand_is_named(fault, rule, says):
    first = check_many_ranks(fault)[0]
    assert (first["rule"], first["certain"]) == (rule, True) and says in first["report"]


@pytest.mark.parametrize(
    ("fault", "mark"),
    sampled(
        [
            ("nan everywhere", "the NaN"),
            ("error everywhere", "the error"),
            ("broadcast", "the broadcast"),
        ],
        ci=["error everywhere"],
    ),
)
def test_ranks_that_agree_share_one_finding(fault, mark):
    [found] = check_many_ranks(fault)
    assert found["at"]["line"] == line(mark)
    assert "-1023" in found["report"].partition("\n  also ")[2].splitlines()[0]


def test_a_healthy_job_is_clear_and_damage_to_many_files_takes_few_lines():
    assert check_many_ranks("none") == []
    for rank in range(100):
        os.truncate(f"job/run.rank{rank}.trace", 3000)
    done = command("check", "job", check=False)
    assert done.stderr.count("\n") < 10 and "and 95 more" in done.stderr
    assert done.returncode == 3 and done.stdout.count("\n") < 10
