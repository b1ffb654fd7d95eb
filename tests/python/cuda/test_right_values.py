"""On a GPU nothing is read too early, and each NaN gets its true origin."""

import json
import math
import sys

import pytest
import torch
import torch_simple_trace as st
from gpu import (
    SIMULATED,
    counted,
    holding,
    only_simulated,
    script,
    work_waits_to_be_asked_for,
    write_through_pointer,
)
from harness import PROGRAMS, command, find, long_limit, names

sys.path.append(str(PROGRAMS))


@pytest.fixture
def search(capfd):
    """Runs `program`, checks that the live and recorded searches agree, and returns the finding."""

    def run(program):
        with st.simple_trace(nan=True, output="run.trace"):
            program()
        found = json.loads(command("nan", "run.trace", "--json", check=False).stdout)
        live = capfd.readouterr().err
        assert found["no_figures"] == [] and found["others"] == []
        assert found["origin"]["op"] in live.splitlines()[0] if found["origin"] else live == ""
        return found

    return run


def test_a_cause_is_proved_from_inputs_that_the_same_launch_reads(search):
    def program():
        x = torch.tensor([math.nan, 0, 2]).cuda()
        torch.log(x[1:], out=holding(torch.tensor([-math.inf, 0.69])))[0].item()

    found = search(program)
    assert (found["origin"]["op"], found["cause"]) == ("aten::log.out", "log of 0")
    assert found["origin"]["inputs"][0]["nan"] == 0


def test_the_inputs_of_a_healthy_op_are_not_read_again(recorded):
    with recorded(norms=True) as calls:
        x = torch.ones(3).cuda()
        torch.ones(3).cuda().copy_(x)
    assert "norm" not in calls[-1]["inputs"][1] and calls[-1]["outputs"][0]["max"] == 1


@pytest.mark.parametrize("size", [3, 500_000])
@pytest.mark.parametrize("first", ["aten::empty.memory_format", "aten::_to_copy"])
def test_an_extensions_write_is_placed_between_two_ops(search, first, size):
    def program():
        torch.zeros(size).cuda()  # so that the block which is allocated next holds no NaN
        x = torch.empty(size, device="cuda") if "empty" in first else torch.ones(size).cuda()
        write_through_pointer(x[-3:], [1, math.nan, 1])
        torch.sum(x, 0, out=holding(torch.tensor(math.nan))).item()

    found = search(program)
    assert (found["written_after"]["op"], found["origin"]["op"]) == (first, "aten::sum.IntList_out")


def test_a_nan_in_a_list_too_long_for_one_launch_is_found_in_its_input(search):
    def program():
        sources, targets = ([torch.ones(2).cuda() for _ in range(200)] for _ in "ab")
        write_through_pointer(sources[199], [math.nan])
        write_through_pointer(targets[199], [math.nan])
        torch._foreach_copy_(targets, sources)
        targets[199][0].item()

    found = search(program)
    assert found["written_after"] and found["origin"]["op"] == "aten::_foreach_copy_"


def test_a_reused_host_buffer_is_not_blamed_on_the_copy(search):
    def program():
        staging = torch.ones(3)
        staging.numpy()[0] = math.nan
        staging.cuda()[0].item()

    assert search(program)["written_after"]["op"] == "aten::resolve_neg"  # by numpy()


@only_simulated
def test_a_copy_to_the_host_is_not_read_before_it_arrives(search):
    def program():
        host = torch.full((4,), math.nan).pin_memory()
        x = torch.ones(4).cuda()
        with work_waits_to_be_asked_for():
            host.copy_(x, non_blocking=True)
            assert math.isnan(host.view(2, 2).numpy()[0, 0])
        assert host.sum().item() == 4

    assert search(program)["origin"] is None
    shown = command("show", "run.trace", "--norms", "--depth", "1").stdout
    assert "nan=" not in shown[shown.index("aten::copy_") :]


def test_a_view_is_not_read_while_another_stream_writes(traced):
    source, side = torch.ones(4).cuda(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with traced(norms=True, depth=1) as calls:
        with torch.cuda.stream(side):
            x = source.clone()
            x.view(2, 2)
        x.view(4, 1)
    assert ["norm=2" in call.results for call in calls] == [True, True, False]


@only_simulated
def test_a_result_is_read_on_its_own_stream(recorded):
    source, side = torch.full((4,), 3.0).pin_memory(), torch.cuda.Stream()
    with recorded(norms=True) as calls, work_waits_to_be_asked_for():
        with torch.cuda.stream(side):
            source.to("cuda", non_blocking=True)
        torch.cuda.current_stream().synchronize()
    assert calls[0]["outputs"][0]["norm"] == 6


def test_no_trace_covers_backward_and_no_more(traced):
    x = torch.ones(4, device="cuda", requires_grad=True)
    hidden, shown = x.sin().sum(), x.exp().sum()
    with traced() as calls:
        with st.no_trace():
            hidden.backward()
        shown.backward()
    assert "aten::cos" not in names(calls) and "aten::mul.Tensor" in names(calls)


def test_autograds_thread_counts_as_this_threads_work(traced):
    x = torch.ones(4, device="cuda", requires_grad=True)
    with traced(norms=True, this_thread=True) as calls:
        x.sin().sum().backward()
    assert find(calls, "aten::cos", "CUDA").tid != find(calls, "aten::sin", "CUDA").tid


def test_torchs_sync_debug_mode_does_not_see_the_tracer(traced):
    x = torch.ones(4).cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with traced(norms=True, depth=1) as calls:
            x.clone()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert calls[0].statistic("norm") == "2"


def test_a_triton_launch_is_a_line_with_statistics(recorded):
    from triton_kernels import launch

    with recorded(norms=True) as calls:
        launch(torch.tensor([-1.0, 2, 3]).cuda())
    call = calls[-1]
    assert (call["op"], call["file"]) == ("triton::log_and_double", launch.__code__.co_filename)
    assert call["input_names"][:4] == ["x", "total", "out", "total"]
    assert [out["shape"] for out in call["outputs"] if "norm" in out] == [[3], [1]]
    assert SIMULATED or (call["outputs"][0]["nan"], call["outputs"][1]["max"]) == (1, 2)


@only_simulated
def test_tritons_autotuning_runs_as_if_untraced(recorded):
    import triton
    from triton_kernels import log_and_double

    def try_once(launch, quantiles):
        launch()
        return [1] * len(quantiles)

    configs = [triton.Config({"BLOCK": size}) for size in (4, 8)]
    tuned = triton.autotune(configs, key=[], do_bench=try_once)(log_and_double)
    tensors = [torch.ones(3).cuda() for _ in range(4)]
    with recorded() as calls, counted() as counts:
        tuned[(1,)](*tensors, 3, WITH_SPARE=True)
    assert counts["launches"] == 3 and [call["op"] for call in calls] == ["triton::log_and_double"]


@long_limit
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductors_triton_kernels_are_traced(mode, capfd):
    torch.compiler.reset()
    compiled = torch.compile(lambda x: (x - 2).log(), mode=mode)
    x = torch.ones(8).cuda()
    with st.simple_trace(norms=True, output="run.trace"):
        for _ in range(3):
            compiled(x).sum().item()
    assert "tracing stopped" not in capfd.readouterr().err
    lines = command("export", "run.trace").stdout.splitlines()
    calls = [json.loads(line) for line in lines]
    kernel = next(call for call in calls if call["kernel"] == "InductorTriton")
    assert "log" in kernel["op"] and kernel["inputs"][0]["max"] == 1
    assert kernel["outputs"][0]["nan"] == 8 or SIMULATED
    assert any(call["op"] == "cuda::graph_replay" for call in calls) == (mode != "default")


@long_limit
def test_a_cold_cache_of_inductors_autotuning_shifts_no_index(tmp_path):
    code = "torch.compile(lambda x: (x - 2).log())(torch.ones(4096).cuda()).cpu().sum()"
    caches = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    for name in "cold", "warm":
        script(code, trace=f"output={name}.trace", env=caches)
    cold, warm = ([call["op"] for call in st.load(f"{name}.trace")] for name in ("cold", "warm"))
    assert cold == warm and list(tmp_path.rglob("*.best_config"))
