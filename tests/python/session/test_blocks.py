"""Blocks inside blocks, decorated generators and coroutines, and asyncio's tasks."""

import asyncio
import functools
import gc
import inspect
import os
import weakref
from pathlib import Path

import pytest
import torch
import torch_simple_trace as st
from harness import findings, names, parse, python
from torch import nn


def read_nan():
    return (-torch.ones(1)).log().item()


INNER_OPTIONS = [
    {"shapes": True, "output": os.devnull},
    {"hashes": True, "output": "inner.trace"},
    {"steps": "100-", "output": "inner.txt"},
    {"this_thread": True, "output": os.devnull},
    {"memory": True},
    {"nan": True, "ignore": "*:*"},
]


@pytest.mark.parametrize("inner", INNER_OPTIONS, ids=lambda options: next(iter(options)))
def test_the_outer_check_follows_a_nan_into_and_out_of_an_inner_block(inner):
    weight = nn.Parameter(-torch.ones(2))
    with st.simple_trace(check="raise"):
        with st.simple_trace(**inner):
            made_inside = weight.log()
        with pytest.raises(st.NonFiniteError, match="made by aten::log"):
            made_inside.sum().backward()
        made_outside = weight.sqrt()
        with pytest.raises(st.NonFiniteError, match="made by aten::sqrt"), st.simple_trace(**inner):
            made_outside.sum().backward()


@pytest.mark.quick
def test_a_block_in_each_step_leaves_the_outer_rules_and_recording_whole(capfd):
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with st.simple_trace(check=True, output="outer.trace"):
        for step in range(12):
            with st.simple_trace(output=f"inner{step}.trace"):
                model(torch.randn(3, 4)).square().mean().backward()
                optimizer.step()
    (found,) = findings("outer.trace")
    assert (found["rule"], found["certain"]) == ("stale_gradient", True)
    assert found["message"] in capfd.readouterr().err
    outer, inner = list(st.load("outer.trace")), list(st.load("inner11.trace"))
    assert [call["index"] for call in outer] == list(range(len(outer)))
    assert [call["index"] for call in inner] == list(range(len(inner)))
    assert [call["op"] for call in outer[-len(inner) :]] == [call["op"] for call in inner]
    assert (outer[-len(inner)]["step"], inner[0]["step"]) == (11, 0)


def test_only_the_inner_block_prints_and_both_count_passes(capfd):
    model = nn.Linear(2, 2)
    with torch.no_grad(), st.simple_trace(check=True, depth=1, output="stdout"):
        torch.ones(1)
        with st.simple_trace(where=True, op="addmm", steps="1"):
            for _ in range(3):
                model(torch.zeros(1, 2))
        torch.eye(1)
    calls = parse(capfd.readouterr().out, filtered=True)
    assert names(calls) == ["aten::ones", "aten::addmm", "aten::eye"]
    assert "step=1" in calls[1].arguments


def test_an_inner_block_for_the_same_file_records_each_call_once():
    with st.simple_trace(check="raise", output="run.trace"):
        torch.ones(1)
        with pytest.raises(st.NonFiniteError), st.simple_trace(hashes=True, output="run.trace"):
            read_nan()
    calls = list(st.load("run.trace"))
    assert [call["index"] for call in calls] == list(range(len(calls)))
    assert sum(call["op"] == "aten::log" for call in calls) == 1


def test_a_fault_that_two_blocks_find_is_raised_once_and_a_recursion_reports_once(capfd):
    with st.simple_trace(check="raise"):
        with pytest.raises(st.NonFiniteError), st.simple_trace(nan="raise"):
            read_nan()
        torch.ones(1)

    @st.simple_trace(nan=True)
    def descend(levels):
        return descend(levels - 1) if levels else read_nan()

    descend(20)
    assert capfd.readouterr().err.count("was made by") == 1


def test_no_trace_disabling_and_a_one_call_check_do_pause_the_outer_rules():
    with st.simple_trace(check="raise"):
        with st.no_trace():
            read_nan()
        assert st.find_first_nan(nn.Softmax(0), torch.tensor([torch.inf])) is not None
        torch.ones(1)
        st.disable_simple_trace()
        with st.simple_trace(output=os.devnull):
            read_nan()


def test_a_spawned_child_keeps_the_outer_rules():
    done = python(
        """
        import multiprocessing, os, torch, torch_simple_trace as st
        def child():
            (-torch.ones(1)).log().item()
        if __name__ == "__main__":
            with st.simple_trace(nan=True), st.simple_trace(output=os.devnull):
                process = multiprocessing.get_context("spawn").Process(target=child)
                process.start(), process.join()
    """,
        warm="torch",
    )
    assert "NaN was made by aten::log" in done.stderr


def hiding_its_kind(function):
    return functools.wraps(function)(lambda: function())


async def coroutine():
    await asyncio.sleep(0)
    return read_nan()


def generator():
    made = (-torch.ones(1)).log()
    yield
    yield made.item()


async def async_generator():
    for item in generator():
        await asyncio.sleep(0)
        yield item


async def drain(items):
    return [item async for item in items]


@pytest.mark.quick
@pytest.mark.parametrize("wrap", [lambda function: function, hiding_its_kind])
@pytest.mark.parametrize(
    ("function", "finish"),
    [
        (coroutine, asyncio.run),
        (generator, list),
        (async_generator, lambda items: asyncio.run(drain(items))),
    ],
)
def test_a_decorator_covers_the_body(function, finish, wrap):
    for options in {}, {"this_thread": True}:
        traced = st.simple_trace(nan="raise", **options)(wrap(function))
        with pytest.raises(st.NonFiniteError, match="made by aten::log"):
            finish(traced())
        assert not st.using_simple_trace()
    for is_kind in inspect.iscoroutinefunction, inspect.isgeneratorfunction:
        assert is_kind(traced) == is_kind(wrap(function))
    with st.simple_trace(nan="raise"):
        finish(st.no_trace()(wrap(function))())


def test_a_decorated_generator_behaves_as_before_and_leaves_its_caller_out():
    events = []

    @st.simple_trace(depth=1, output="run.txt")
    def echo():
        try:
            events.append((yield torch.ones(1)))
            yield
        except KeyError:
            yield torch.eye(1)
        finally:
            events.append("closed")
        return "result"

    items = echo()
    first = weakref.ref(next(items))
    gc.collect()
    assert first() is None and not st.using_simple_trace()
    torch.zeros(1), items.send("sent"), items.throw(KeyError())
    with pytest.raises(StopIteration, match="result"):
        next(items)
    abandoned = echo()
    next(abandoned), abandoned.close()
    assert events == ["sent", "closed", "closed"] and not st.using_simple_trace()
    calls = parse(Path("run.txt").read_text(), filtered=True)
    assert names(calls) == ["aten::ones", "aten::eye", "aten::ones"]


async def together(*tasks):
    return await asyncio.gather(*tasks, return_exceptions=True)


def test_a_guard_for_one_thread_covers_its_own_task_and_those_that_it_starts():
    async def work(op):
        await asyncio.sleep(0)
        op(1)

    async def request(name, op):
        with st.simple_trace(this_thread=True, depth=1, output=f"{name}.txt"):
            for _ in range(2):
                await work(op)
                assert st.using_simple_trace()
            await asyncio.create_task(work(op))

    async def unguarded():
        for _ in range(3):
            await work(torch.rand)
            assert not st.using_simple_trace()

    tasks = request("a", torch.ones), request("b", torch.eye), unguarded()
    assert asyncio.run(together(*tasks)) == [None] * 3
    for name, op in ("a", "aten::ones"), ("b", "aten::eye"):
        assert names(parse(Path(f"{name}.txt").read_text(), filtered=True)) == [op] * 3


def test_no_trace_hides_only_its_own_task():
    async def hidden():
        with st.no_trace():
            await asyncio.sleep(0.01)
            return read_nan()

    async def seen(loss, gradient):
        loss.backward(gradient)  # the first op of this task runs inside autograd's engine
        return read_nan()

    with st.simple_trace(nan="raise"):
        loss = nn.Parameter(torch.ones(1)) * 2
        quiet, loud = asyncio.run(together(hidden(), seen(loss, torch.ones(1))))
        assert isinstance(quiet, float) and isinstance(loud, st.NonFiniteError)
        with pytest.raises(st.NonFiniteError):
            read_nan()
        with st.no_trace():
            assert isinstance(asyncio.run(coroutine()), float)
