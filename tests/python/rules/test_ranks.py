"""The rules `hang` and `collective`, on real gloo jobs."""

import re
import time
from pathlib import Path

import pytest
import torch
import torch_simple_trace as st
from harness import (
    PROGRAMS,
    command,
    eventually,
    findings,
    interpreter,
    line_of,
    python_file,
    running_ranks,
)

SCRIPT = PROGRAMS / "troubled_job.py"


def job(fault, ranks=2, options=""):
    Path("store").unlink(missing_ok=True)
    return running_ranks(interpreter("torch"), SCRIPT, fault, ranks=ranks, options=options)


def rules(found):
    return [(one["rule"], one["certain"]) for one in found]


def lines_by_rank(finding):
    return {call["rank"]: call["line"] for call in [finding["at"], *finding["related"]]}


def line(mark):
    return line_of(f"# {mark}", SCRIPT)


def finish(processes):
    return [process.wait() for process in processes]


@pytest.mark.quick
@pytest.mark.parametrize("options", ["", ",keep=64KB,shapes=0,where=0"])
def test_a_healthy_job_with_subgroups_and_messages_has_no_finding(options):
    with job("none", ranks=3, options=options) as processes:
        assert finish(processes) == [0, 0, 0]
    assert findings(".") == []
    assert "pass the job's folder" in command("check", "run.rank0.trace").stdout


@pytest.mark.quick
def test_a_rank_that_stalls_is_a_hint_while_it_lives_and_certain_once_the_job_is_killed():
    with job("stalls", ranks=3):
        [hang] = eventually(
            lambda found: found and "ranks 0-1 wait for rank 2" in found[0]["message"]
        )
        assert rules([hang]) == [("hang", False)]
        assert lines_by_rank(hang) == {0: line("the usual"), 2: line("the last op")}
        time.sleep(1.5)  # the ranks note that they are alive four times a second
    hang, killed = findings(".")
    assert re.search(r"also .*: killed", killed["report"])
    assert rules([hang, killed]) == [("hang", True), ("error", True)]
    assert "waited for rank 2" in hang["message"] and "was killed" in killed["message"]

    with job("none", ranks=3) as processes:
        finish(processes)
    assert [one["message"].startswith("In an earlier run") for one in findings(".")] == [True] * 2


def test_a_job_that_is_killed_while_it_works_has_no_certain_hang():
    with job("busy", options=",keep=256KB"):
        eventually(lambda _: Path("run.rank1.trace").stat().st_size > 200_000)
        for _ in range(5):
            assert not any(one["certain"] for one in findings("."))
    found = eventually(lambda found: ("error", True) in rules(found))
    assert [rule for rule, certain in rules(found) if certain] == ["error"]


@pytest.mark.parametrize("options", ["", ",shapes=0,where=0"])
def test_the_first_collective_that_differs_is_named_with_the_odd_rank_first(options):
    with job("other op", ranks=3, options=options):
        found = eventually(
            lambda found: (
                rules(found)[:1] == [("collective", True)]
                and len(found[0]["related"]) == 1
                and "0-1" in found[0]["message"]
            )
        )
    assert re.fullmatch(
        r"The ranks disagree on collective 4 of the default process group: rank 2 called"
        r" c10d::barrier, but ranks 0-1 called c10d::allreduce_ of f32\[4\]@cpu",
        found[0]["message"],
    )
    assert lines_by_rank(found[0]) == {2: line("the other op"), 0: line("the usual")}


def test_each_process_group_is_compared_on_its_own():
    with job("other op in a subgroup", ranks=3):
        found = eventually(lambda found: rules(found)[:1] == [("collective", True)])
    assert "collective 1 of process group 1 (ranks 1-2)" in found[0]["message"]
    assert lines_by_rank(found[0]) == dict.fromkeys([1, 2], line("in the subgroup"))
    assert rules(found).count(("collective", True)) == 1


def test_a_mismatch_that_the_backend_lets_pass_is_found():
    with job("other dtype") as processes:
        assert finish(processes) == [0, 0]
    [found] = findings(".")
    assert found["certain"] and "i32[4]" in found["message"]


@pytest.mark.parametrize(
    ("fault", "marks"),
    [
        ("other group first", ["the usual", "the other group"]),
        ("both receive", ["the receive"] * 2),
        ("other tags", ["the tags"] * 2),
    ],
)
def test_ranks_that_wait_for_each_other_are_a_deadlock(fault, marks):
    with job(fault):
        [hang] = eventually(lambda found: rules(found) == [("hang", True)])
    assert re.match(
        "Deadlock: rank 0 waits for rank 1 in .*; rank 1 waits for rank 0 in ", hang["message"]
    )
    assert lines_by_rank(hang) == dict(enumerate(map(line, marks)))


def test_the_rank_that_failed_first_is_blamed_for_the_others():
    with job("raises", ranks=3) as processes:
        finish(processes)
    [first] = findings(".")
    assert (first["rule"], first["at"]["rank"], first["at"]["line"]) == (
        "error",
        2,
        line("the error"),
    )
    assert "ranks 0-1: raised" in first["report"]


def test_a_rank_that_is_killed_is_blamed_for_the_errors_of_the_others():
    with job("is killed") as processes:
        finish(processes)
    [found] = eventually(lambda found: len(found) == 1)
    assert "was killed" in found["message"] and found["at"]["rank"] == 1
    assert "rank 0: raised" in found["report"]


def test_an_error_whose_clean_up_hangs_is_shown():
    with job("cleans up"):
        _, error = eventually(lambda found: rules(found) == [("hang", True), ("error", False)])
    assert (error["at"]["rank"], error["at"]["line"]) == (1, line("on its way"))


def test_a_rank_that_waited_for_a_busy_one_when_the_job_was_killed_is_a_hint():
    with job("evaluates"):
        eventually(lambda found: found and "waits for rank 1" in found[0]["message"])
    found = eventually(
        lambda found: ": killed" in found[0]["report"] or ": raised" in found[0]["report"]
    )
    assert [rule for rule, certain in rules(found) if certain] == ["error"]


def test_a_rank_that_leaves_early():
    with job("leaves") as processes:
        finish(processes)
    first = findings(".")[0]
    assert rules([first]) == [("collective", True)] and first["at"]["line"] == line("the usual")
    assert "rank 1 exited without calling it" in first["message"]


def test_a_timeout_is_traced_to_the_rank_that_never_came():
    with job("times out"):
        hang, _ = eventually(lambda found: rules(found) == [("hang", True), ("error", True)])
    assert "for rank 1" in hang["message"] and hang["at"]["line"] == line("the timeout")


def test_an_undefined_metric_is_a_hint_on_the_rank_that_receives_it_too():
    with job("metric", options=",check=raise") as processes:
        assert finish(processes) == [0, 0]
    [found] = findings(".")
    assert (found["rule"], found["certain"], found["at"]["rank"]) == ("nan", False, 1)


def test_ranks_that_were_traced_for_different_spans_raise_no_alarm():
    Path("script.py").write_text("""if True:
        import pathlib, torch, torch.distributed as dist, torch_simple_trace as st
        def work(rank):
            store = pathlib.Path("store").resolve().as_uri()
            dist.init_process_group("gloo", store, rank=rank, world_size=2)
            for size in range(1, 9):
                if size == 2 + rank:
                    st.enable_simple_trace(output="run.trace")
                if size == 5 + 2 * rank:
                    st.disable_simple_trace()
                dist.all_reduce(torch.ones(size))
        if __name__ == "__main__":
            torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
    """)
    python_file("script.py", env={"GLOO_SOCKET_IFNAME": "lo"}, warm="torch")
    assert len(list(Path().glob("run.rank*.trace"))) == 2 and findings(".") == []


def test_one_process_that_runs_no_op_for_long_is_a_hint():
    with st.simple_trace(output="run.trace"):
        torch.ones(1)  # then nothing
        time.sleep(1.1)
        [found] = findings("run.trace")
    assert rules([found]) == [("hang", False)]
    assert found["at"]["line"] == line_of("# then nothing", __file__)
    assert findings("run.trace") == []
