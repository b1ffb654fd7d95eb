"""Backends that only queue their collectives, and kernels that are collectives themselves."""

import json

import pytest
from harness import command, findings, messages, python
from queued_jobs import findings_of_job, line


@pytest.mark.parametrize(
    ("kind", "op"),
    [
        pytest.param("plain", "c10d::allreduce_", marks=pytest.mark.quick),
        ("in another group", "c10d::allreduce_"),
        ("coalesced", "c10d::allreduce_coalesced_"),
        ("functional", "c10d::allreduce_"),
        ("symmetric", "symm_mem::one_shot_all_reduce"),
    ],
)
def test_a_timeout_is_a_hang_at_the_first_collective_that_was_not_matched(kind, op):
    [found] = findings_of_job(kind, "a rank stalls")
    assert (found["rule"], found["certain"]) == ("hang", True)
    assert found["message"].startswith(f"Hang: rank 0 waited for rank 1 in {op} ")
    assert (found["at"]["rank"], found["at"]["line"]) == (0, line(kind))
    assert "Flight Recorder" in found["report"]


def test_that_collective_is_found_although_hundreds_were_queued_after_it():
    [found] = findings_of_job("plain", "far ahead")
    assert (found["rule"], found["at"]["line"]) == ("hang", line("plain"))


@pytest.mark.parametrize(
    ("fault", "place"),
    [("the device stalls", "in device::wait"), ("outside an op", "after c10d::broadcast_")],
)
def test_a_timeout_with_all_collectives_matched_is_a_hang_in_the_wait(fault, place):
    [found] = findings_of_job("plain", fault)
    assert (found["rule"], found["certain"]) == ("hang", True)
    assert found["message"].startswith(f"Hang: rank 0 timed out {place} at queued_job.py:")


def test_the_rank_that_failed_comes_before_the_timeout_that_it_caused():
    error, hang = findings_of_job("plain", "a rank raises")
    assert (error["rule"], error["at"]["line"]) == ("error", line("the error"))
    assert "rank 0: timed out" in error["report"]
    assert (hang["rule"], hang["at"]["line"]) == ("hang", line("plain"))


def test_an_abort_while_a_kernel_computes_on_the_cpu_is_a_crash():
    [found] = findings_of_job("plain", "a kernel aborts")
    assert found["rule"] == "error" and "crashed with an abort" in found["message"]


JOB = """
import math, os, sys, threading, time, torch, torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
rank = int(os.environ["RANK"])
dist.init_process_group("fake", rank=rank, world_size=2, store=FakeStore())
"""


def as_rank(rank, code, trace, **options):
    variables = {"RANK": str(rank), "WORLD_SIZE": "2"}
    return python(JOB + code, trace=trace, env=variables, warm="torch", **options)


def test_the_last_words_of_a_live_check_do_not_call_it_a_crash():
    code = """
library = torch.library.Library("device", "DEF")
library.define("wait(Tensor x) -> ()")
library.impl("wait", lambda x: time.sleep(600), "CPU")
threading.Timer(0.5, os.abort).start()
torch.ops.device.wait(torch.ones(1))
"""
    [message] = messages(as_rank(0, code, "check", check=False))
    assert "crashed" not in message and "if that was a watchdog's timeout" in message


@pytest.mark.parametrize(
    ("name", "kernel", "call"),
    [
        ("one_shot_all_reduce", "lambda x, *others: summed(x.clone())", "op(x, 'sum', '0')"),
        ("two_shot_all_reduce_", "lambda x, *others: summed(x)", "op(x, 'sum', '0')"),
        (
            "two_shot_all_reduce_out",
            "lambda *given: summed(given[-1])",
            "op(x, 'sum', '0', torch.full((4,), math.nan))",
        ),
    ],
)
def test_a_nan_is_followed_through_symmetric_memory_to_the_rank_that_made_it(name, kernel, call):
    code = f"""
def summed(result):
    return result.fill_(math.nan)
library = torch.library.Library("symm_mem", "IMPL")
library.impl("{name}", {kernel}, "CPU")
op = torch.ops.symm_mem.{name}
x = torch.full((4,), 1.0 - 2 * rank).sqrt()
{call}.sum().item()
"""
    [received] = messages(as_rank(0, code, "nan,output=run.trace"))
    assert f"NaN came from another rank through symm_mem::{name}" in received
    as_rank(1, code, "nan,output=run.trace")
    origin = json.loads(command("nan", ".", "--json", check=False).stdout)["origin"]
    assert (origin["op"], origin["rank"]) == ("aten::sqrt", 1)


def test_ranks_need_not_match_each_others_one_sided_ops():
    code = """
library = torch.library.Library("symm_mem", "IMPL")
library.impl("nvshmem_put", lambda *given: None, "CPU")
x = torch.ones(4)
if rank == 0:
    torch.ops.symm_mem.nvshmem_put(x, 1)
dist.all_reduce(x)
"""
    for rank in 0, 1:
        as_rank(rank, code, "output=run.trace")
    assert findings(".") == []
