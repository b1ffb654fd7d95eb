"""Naming the origin of a NaN, live and from a recording, with no false alarm.

Each program in nan_cases/ is healthy, or marks its origin with a model-labelled comment.
"""

import array
import ctypes
import json
import re
import runpy
from pathlib import Path

import pytest
import torch
import torch_simple_trace as st
from harness import (
    PROGRAMS,
    command,
    line_of,
    long_limit,
    messages,
    python,
    python_file,
    python_with_late_device,
    sampled,
    torchrun,
)
from torch import nn

CASES = sorted((Path(__file__).parent / "nan_cases").glob("*.py"))
INF = float("inf")


def search(*paths):
    done = command("nan", *(paths or ["run.trace"]), "--json", "--all", check=False)
    found = json.loads(done.stdout)
    assert done.returncode == (found["origin"] is not None) and done.stderr == ""
    return found


@pytest.fixture
def both_ways(capfd):
    """Runs `program` live and recorded. Returns the live report, and what the search finds."""

    def run_twice(program):
        try:
            with st.simple_trace(nan=True):
                program()
            live = capfd.readouterr()
            with st.simple_trace(norms=True, output="run.trace"):
                program()
        finally:
            torch.use_deterministic_algorithms(False)
        assert " OP: " not in live.out
        return live.err.partition("simple-trace: ")[2], search()

    return run_twice


@pytest.mark.quick
@pytest.mark.parametrize("case", CASES, ids=lambda path: path.stem)
def test_case(both_ways, case):
    live, found = both_ways(lambda: runpy.run_path(str(case)))
    marker = re.search(r"# origin: (\S+) (\w+)", case.read_text())
    if marker is None:
        assert (live, found["origin"]) == ("", None)
        return
    op, phase_or_kind = marker.groups()
    origin, line = found["origin"], line_of(marker[0], case)
    assert (origin["op"].split(".")[0], origin["file"], origin["line"]) == (op, str(case), line)
    assert phase_or_kind == (origin["phase"] if found["kind"] == "computed" else found["kind"])
    assert found["others"] == [] and "simple-trace: " not in live
    assert op in live.splitlines()[0] and f"{case}:{line}\n" in live and marker[0] in live
    assert len(live.splitlines()) <= 24


@pytest.mark.quick
@pytest.mark.parametrize(
    ("compute", "cause"),
    [
        (lambda x: (x - 1).log(), "log of 0"),
        (lambda x: (-x).log(), "log of a negative number"),
        (lambda x: (-x).sqrt(), "square root of a negative number"),
        (lambda x: (x - 1) / (x - 1), "0/0"),
        (lambda x: x / (x - 1), "division by zero"),
        (lambda x: x.half().mul(9).exp(), "float16 overflow"),
        (lambda x: x.masked_fill(x > 0, -INF).softmax(0), "a row that is all -inf"),
        (lambda x: (x - 1) * -INF, "0 * inf"),
        (lambda x: x.acos(), "an input outside [-1, 1]"),
        (lambda x: x[:0].mean(), "0/0: a mean of no elements"),
        (lambda x: (x - 1).digamma(), None),
    ],
)
def test_a_cause_is_given_where_the_statistics_prove_it(both_ways, compute, cause):
    live, found = both_ways(
        lambda: compute(torch.arange(1.0, 4.0, requires_grad=True)).sum().backward()
    )
    assert found["origin"] and found["cause"] == cause
    assert re.findall(r"cause +(.*)", live) == [cause] * (cause is not None)


@pytest.mark.quick
def test_the_report_of_an_unedited_script():
    done = python_file(CASES[0].parent / "left_padded_attention.py", trace="nan", warm="compiler")
    assert len(messages(done)) == 1 and " OP: " not in done.stdout
    expected = [
        r"NaN was made by aten::_softmax \(#\d+\), called through aten::softmax.int",
        r"when +step 2, forward",
        r"module +LanguageModel.attention",
        r"inputs +self: f32\[4,7,7\]@cpu norm=\S+ .* -inf=\d+",
        r"then +aten::bmm in LanguageModel.attention at left_padded_attention.py:\d+",
        r"harm +it reaches the loss",
    ]
    assert re.search(".*".join(expected), done.stderr, re.DOTALL), done.stderr


def test_growth_before_an_overflow_is_shown(both_ways):
    live, found = both_ways(lambda: runpy.run_path(str(CASES[0].parent / "rent_regression_sgd.py")))
    norms = [step["norm"] for step in found["growth"]]
    assert len(norms) > 4 and norms == sorted(norms) and f"{norms[-1]:.3g}" in live
    assert found["growth"][-1]["step"] == found["origin"]["step"] - 1


def test_harmless_origins_are_listed_on_request(both_ways):
    _, found = both_ways(lambda: [torch.zeros(2).div(0).nan_to_num().sum().item() for _ in "abc"])
    assert [(h["origin"]["op"], h["times"]) for h in found["harmless"]] == [("aten::div.Tensor", 3)]
    assert "--all lists them" in command("nan", "run.trace").stdout
    assert re.search(r"3  computed +aten::div.* 0/0", command("nan", "run.trace", "--all").stdout)


def test_a_nan_written_behind_torchs_back_is_called_an_input(both_ways):
    def program():
        x = torch.ones(3)
        x.numpy()[0] = float("nan")
        x.exp().sum().item()

    live, found = both_ways(program)
    assert (found["kind"], found["written_after"]["op"]) == ("input", "aten::resolve_neg")
    assert re.match(
        r"NaN was written by code outside the dispatcher, between .* and aten::exp", live
    )


def write_nan(tensor):
    """Writes through the tensor's pointer, with no op, as an extension's kernel would."""
    numbers = (ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr())
    numbers[:] = [float("nan")] + [1] * (tensor.numel() - 1)
    return tensor


@pytest.mark.quick
@pytest.mark.parametrize(
    ("make", "use"),
    [
        (lambda x: torch.empty(3), lambda y: y[:2].exp()),
        (lambda x: x * 2, lambda y: y.add_(1)),
        (lambda x: x * 2, lambda y: y.log_()),
        (lambda x: x * 2, lambda y: y.div_(torch.ones(3))),
        (lambda x: x * 2, lambda y: torch._foreach_mul_([torch.ones(1), y], 2)[1]),
    ],
)
def test_a_write_through_a_pointer_is_placed_between_two_lines(both_ways, make, use):
    def program():
        torch.use_deterministic_algorithms(True)  # new memory is full of NaN
        for _ in range(3):
            use(write_nan(make(torch.ones(3)))).sum().item()

    live, found = both_ways(program)
    lines = found["written_after"]["line"], found["origin"]["line"]
    assert lines == (make.__code__.co_firstlineno, use.__code__.co_firstlineno)
    assert (
        found["others"] == [] and "outside the dispatcher" in live and "simple-trace:" not in live
    )


@pytest.mark.parametrize(
    "fault",
    [lambda x: x.sub_(2).log_(), lambda x: x.half().mul_(7e4), lambda x: x.div_(x - 1)],
)
def test_an_op_in_place_that_can_have_made_it_is_still_the_origin(both_ways, fault):
    found = both_ways(lambda: fault(torch.ones(3)).sum().item())[1]
    assert (found["kind"], found["written_after"]) == ("computed", None)


def test_a_nan_that_several_waits_deliver_is_traced_to_its_rank():
    if not hasattr(torch.ops._c10d_functional, "wait_tensors"):
        pytest.skip("this torch waits for one tensor at a time")
    script = PROGRAMS / "collectives_in_flight.py"
    python_file(script, "wait", trace="norms,output=run.trace", warm="torch")
    found = search("run.rank0.trace", "run.rank1.trace")
    assert (found["origin"]["op"], found["origin"]["rank"], found["others"]) == ("aten::log", 1, [])


def test_a_freed_storages_story_does_not_pass_to_the_next(both_ways):
    def program():
        for _ in range(500):
            torch.empty(2)
            torch.zeros(2).div(0)
        data = array.array("f", [1, float("nan")])
        torch.frombuffer(data, dtype=torch.float32).sum().item()

    found = both_ways(program)[1]
    assert (found["kind"], found["origin"]["op"]) == ("input", "aten::sum")


def test_a_custom_op_is_looked_into(both_ways):
    @torch.library.custom_op("nan_test::root", mutates_args=())
    def root(x: torch.Tensor) -> torch.Tensor:
        return x.sqrt()

    found = both_ways(lambda: root(-torch.ones(2)).tolist())[1]
    assert (found["origin"]["op"], found["called_through"]) == ("aten::sqrt", "nan_test::root")


def test_a_label_made_inside_a_custom_op_that_writes_survives_it(both_ways):
    @torch.library.custom_op("nan_test::root_", mutates_args=["x"])
    def root_(x: torch.Tensor) -> None:
        x[:1].sqrt_()

    def program():
        x = torch.frombuffer(array.array("f", [-1, 1]), dtype=torch.float32)
        root_(x)
        x.sum().item()

    assert both_ways(program)[1]["origin"]["op"] == "aten::sqrt_"


def test_nan_with_an_output_also_traces(traced, capfd):
    with traced(nan=True, op="aten::log") as calls:
        torch.zeros(1).sqrt().div(0).log().item()
    assert [call.op for call in calls] == ["aten::log"] and "nan=1" in calls[0].results
    assert "made by aten::div" in capfd.readouterr().err


@pytest.mark.quick
@pytest.mark.parametrize("harm", [torch.Tensor.backward, torch.Tensor.item, torch.Tensor.tolist])
def test_raise_stops_before_the_weights_are_spoilt(harm, capfd):
    weight = nn.Parameter(-torch.ones(2))
    with st.simple_trace(nan="raise"), pytest.raises(st.NonFiniteError, match="aten::sqrt"):
        harm(weight.sqrt().sum())
    assert weight.grad is None and capfd.readouterr().err == ""


def test_raise_from_the_environment():
    code = "import torch; print(torch.zeros(2).div(0).argmax()); print('went on')"
    done = python(code, trace="nan=RAISE", check=False, warm="torch")
    assert done.stdout == "" and "NonFiniteError: NaN was made by aten::div" in done.stderr


@pytest.mark.quick
def test_the_evidence_is_set_aside_before_keep_overwrites_it(capfd):
    with st.simple_trace(nan=True, output="run.trace", keep="64KB"):
        x = torch.ones(2).neg().sqrt()
        for _ in range(3000):
            x.sum().item()
    assert "nan-run.trace" in capfd.readouterr().err
    assert search("nan-run.trace")["origin"]["op"] == "aten::sqrt"
    assert search()["before_start"]
    assert "lies before the start" in command("nan", "run.trace", check=False).stdout


def test_a_call_whose_beginning_keep_dropped_is_not_blamed():
    for extra in range(80):  # moves the cut through every part of a call
        with st.simple_trace(norms=True, output="run.trace", keep="64KB"):
            x = torch.ones(2).neg().sqrt()
            for _ in range(1000 + 13 * extra):
                x.sum().item()
        assert search()["before_start"]


def test_a_recording_without_values_is_refused(recorded):
    with recorded():
        torch.ones(1)
    done = command("nan", "run.trace", check=False)
    assert done.returncode == 2 and "SIMPLE_TRACE=norms" in done.stderr


@pytest.mark.quick
def test_on_a_device_the_search_waits_for_nothing():
    done = python_with_late_device("""
        x = torch.zeros(2).to("late")
        with st.simple_trace(nan=True, output="run.trace"):
            x = x.div(x)
            for _ in range(50):
                x = x.add(1)
            assert backend.late_waits() == 0
            x.cpu().argmax()
    """)
    assert len(messages(done)) == 1 and re.search(r"made by aten::div.*\n.*0/0", done.stderr)
    assert (search()["origin"]["line"], search()["cause"]) == (5, "0/0")


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "tensor"])
def test_the_rank_where_it_began_is_named(strategy):
    script = PROGRAMS / "distributed_training.py"
    done = torchrun(script, strategy, "fault", trace="nan,output=run.trace", warm="compiler")
    assert "came from another rank" in done.stderr and "made by aten::div" in done.stderr
    assert search("run.rank0.trace")["kind"] == "received"
    found = search("run.rank0.trace", "run.rank1.trace")
    place = [found["origin"][key] for key in ("rank", "step", "op", "line")]
    assert place == [1, 1, "aten::div.Tensor", line_of("# the fault", script)]
    assert found["others"] == []


def pretrained(name):
    import timm
    import transformers

    torch.manual_seed(0)
    tokens = torch.randint(1, 1000, (2, 8))
    mask = torch.arange(8) < torch.tensor([[8], [5]])
    if name.startswith("timm/"):
        model = timm.create_model(f"hf-hub:{name}", pretrained=True)
        images = torch.randn(2, 3, 32, 32)
        return model, lambda: nn.functional.cross_entropy(model(images), tokens[:, 0])
    kind = "MaskedLM" if "bert-" in name else "Seq2SeqLM" if "t5" in name else "CausalLM"
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name)
    labels = tokens.masked_fill(~mask, -100)
    return model, lambda: model(tokens, attention_mask=mask.long(), labels=labels).loss


def train(model, loss, autocast):
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5)
    for _ in range(2):
        with torch.autocast("cpu", enabled=autocast):
            value = loss()
        optimizer.zero_grad()
        value.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        print(value.item())


@long_limit
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    "name",
    sampled(
        [
            "distilbert/distilgpt2",
            "google-bert/bert-base-uncased",
            "google-t5/t5-small",
            "timm/resnet18.a1_in1k",
        ],
        ci=["timm/resnet18.a1_in1k"],
    ),
)
def test_healthy_training_raises_no_alarm(name, autocast):
    model, loss = pretrained(name)
    with st.simple_trace(nan="raise", output="run.trace"):
        train(model, loss, autocast)
    assert search()["origin"] is None


@pytest.mark.sweep
@long_limit
def test_a_fault_deep_in_a_real_model_is_named_exactly(capfd):
    model, loss = pretrained("distilbert/distilgpt2")

    class Root(nn.Module):
        def forward(self, x):
            return (x * (x > 0)).sqrt()  # planted

    model.transformer.h[4].mlp.act = Root()
    with st.simple_trace(nan=True, output="run.trace"):
        train(model, loss, autocast=False)
    module, line = "GPT2LMHeadModel.transformer.h.4.mlp.act", line_of("# planted", __file__)
    found = search()
    place = [found["origin"][key] for key in ("op", "phase", "step", "module", "line")]
    assert place == ["aten::div.Tensor", "backward", 0, module, line] and found["others"] == []
    live = capfd.readouterr().err
    assert live.count("simple-trace: ") == 1 and module in live


def test_a_custom_op_that_fills_an_argument_without_declaring_it(both_ways, op_library):
    def copy_in(source, buffer):
        return buffer[:2].copy_(source)

    library = op_library("nan_test")
    library.define("copy_in(Tensor source, Tensor buffer) -> Tensor")
    library.impl("copy_in", copy_in, "CPU")

    def program():
        buffer = torch.frombuffer(bytearray(16), dtype=torch.float32)
        torch.ops.nan_test.copy_in(torch.ones(2).div(0), buffer).sum().item()

    assert both_ways(program)[1]["origin"]["op"] == "aten::div.Tensor"


@pytest.mark.parametrize("is_scaled", [False, True])
def test_a_loss_scaler_skips_gradients_that_were_written_outside_the_dispatcher(is_scaled):
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler = torch.amp.GradScaler("cpu", enabled=is_scaled)
    overflow = array.array("f", [torch.inf])
    with st.simple_trace(norms=True, output="run.trace"):
        scaler.scale(model(torch.ones(4)).sum()).backward()
        ctypes.memmove(model.weight.grad.data_ptr(), overflow.buffer_info()[0], 4)
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        scaler.step(optimizer)
        scaler.update()
    assert command("nan", "run.trace", check=False).returncode == (0 if is_scaled else 1)
