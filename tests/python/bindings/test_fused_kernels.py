"""Inductor's graphs and fused kernels in the trace."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch
import torch_simple_trace as st
from harness import (
    PROGRAMS,
    command,
    find,
    line_of,
    long_limit,
    messages,
    parse,
    python,
    python_file,
)
from torch_simple_trace._compiled import generated_code

pytestmark = long_limit


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def test_a_graph_from_the_cache_names_its_file_its_kernels_and_the_faulty_line():
    original, script = PROGRAMS / "compiled_fault.py", Path("model.py").resolve()
    untraced = python_file(original, warm="compiler")
    script.write_text("# The cached graph has another file and lines.\n" + original.read_text())
    traced = python_file(script, trace="nan,hashes,output=run.trace", warm="compiler")
    assert traced.stdout == untraced.stdout and messages(traced) == []

    calls = list(st.load("run.trace"))
    graphs = [call for call in calls if call["kernel"] == "Inductor"]
    assert [(g["op"].split(".")[0], g["phase"]) for g in graphs] == [
        ("inductor::forward", "forward"),
        ("inductor::backward", "backward"),
    ]
    source = Path(graphs[0]["inputs"][-1])
    assert graphs[0]["op"].endswith(source.name)
    inside = [c for c in calls if graphs[0]["index"] < c["index"] < graphs[1]["index"]]
    inside = [c for c in inside if c["depth"] == 1 and re.search("fused|addmm", c["op"])]
    assert [c["op"] for c in inside[::2]] == ["aten::addmm.out"] * 3
    assert [c["kernel"] for c in inside[1::2]] == ["InductorCpp"] * 3
    kernels = [dict(zip(c["input_names"], c["inputs"], strict=True)) for c in inside[1::2]]
    assert kernels[0]["ops"] == ["tanh"] and kernels[1]["ops"] == ["add", "log", "sigmoid"]
    endings = ["# in the first kernel"], ["# the fault", "# in the second kernel"]
    for kernel, ends in zip(kernels, endings, strict=False):
        assert kernel["lines"] == [f"{script}:{line_of(end, script)}" for end in ends]
    for call in inside[1::2]:
        assert call["op"].removeprefix("inductor::") in source.read_text()
        assert all("norm" in result and "hash" in result for result in call["outputs"])

    # Not warm, so that one run imports the compiler after tracing has begun.
    faulty = python_file(script, "fault", trace="nan,output=run.trace")
    origin = json.loads(command("nan", "run.trace", "--json", check=False).stdout)["origin"]
    assert (origin["op"], origin["line"]) == (inside[3]["op"], line_of("# the fault", script))
    assert origin["op"] in messages(faulty)[0] and "torch.log(x + shift)" in faulty.stderr


@pytest.mark.quick
def test_a_graph_compiled_earlier_is_traced_and_then_left_as_it_was(traced):
    compiled, x = torch.compile(lambda x: (x.sin() * 3).sum(1)), torch.ones(4, 8)
    expected = compiled(x)
    with traced(norms=True) as calls:
        assert torch.equal(compiled(x), expected)
    graph, kernel = (call for call in calls if call.op.startswith("inductor::"))
    assert kernel.parent is graph and 'ops=["mul", "sin", "sum"]' in kernel.arguments
    assert float(kernel.statistic("norm")) == pytest.approx(expected.norm().item(), rel=1e-4)
    module = sys.modules[f"torch._inductor.runtime.compile_tasks.{graph.op.split('.')[1]}"]
    assert "_Kernel" not in type(vars(module)[kernel.op.removeprefix("inductor::")]).__name__


def test_the_generated_code_is_the_same_with_tracing_on():
    from torch._inductor.utils import run_and_get_code

    def code():
        torch.compiler.reset()
        with torch._inductor.config.patch(fx_graph_cache=False):
            _, (text,) = run_and_get_code(torch.compile(lambda x: (x @ x).cos()), torch.ones(4, 4))
        return re.sub(r"# AOT ID.*", "", text)

    untraced = code()
    with st.simple_trace(norms=True, output="run.trace"):
        assert code() == untraced


def test_a_kernel_that_raises_steps_out(traced):
    compiled = torch.compile(lambda x, i: x[i] + 1)
    compiled(torch.ones(3), torch.tensor([0, 1]))
    with traced() as calls, pytest.raises((RuntimeError, IndexError), match="out of bounds"):
        compiled(torch.ones(3), torch.tensor([0, 7]))
    raised = [call for call in calls if call.op.startswith("inductor::")]
    assert len(raised) == 2 and all("out of bounds" in call.results for call in raised)


TRITON_KERNEL = """
@triton_heuristics.template(
    triton_meta={'signature': {'a': '*fp32', 'b': '*fp32', 'out_ptr': '*fp32', 'arg_LSE': '*fp32',
                               'arg_MAX': '*fp32', 'lock': '*i32', 'n': 'i32'}, 'device': Device()},
    inductor_meta={'mutated_arg_names': ['a', 'lock']})
@triton.jit
def k(a, b, out_ptr, arg_LSE, arg_MAX, lock, n, B: tl.constexpr):
    WITH_MAX: tl.constexpr = False
    where = b + n
    value = tl.load(where) + tl.load(out_ptr) + tl.load(a)
    where = arg_LSE + n
    put(where, value)
    tl.store(a, value)
    if WITH_MAX:
        tl.store(arg_MAX, value)
    triton_helpers.barrier(lock)

@triton.jit
def put(pointer, value):
    tl.store(pointer, value)
"""


@pytest.mark.quick
@pytest.mark.parametrize(
    "kernel",
    [TRITON_KERNEL, f"k = async_compile.triton('k', {TRITON_KERNEL!r})\n"],
    ids=["code", "text"],
)
def test_the_roles_of_triton_arguments_do_not_come_from_their_names(kernel):
    code = generated_code.read(
        kernel + "def call(args):\n"
        "    buf0 = empty_strided_cuda((4,), (1,), torch.float32)\n"
        "    extern_kernels.mm(a, b, out=buf0)\n"
        "    buf1 = buf0; del buf0\n"
        "    buf2 = empty_strided_cuda((4,), (1,), torch.float32)\n"
        "    buf3 = empty_strided_cuda((4,), (1,), torch.float32)\n"
        "    k.run(buf1, a, b, buf2, buf3, lock, 4, stream=stream0)\n"
    )
    (kernel,) = code.kernels
    uses = ["r" * argument.read + "w" * argument.written for argument in kernel.arguments]
    assert uses == ["rw", "r", "r", "w", "", "rw", "r"]
    assert (kernel.kind, kernel.buffers, code.library_ops) == ("InductorTriton", [1, 2], {0: "mm"})


def test_a_nan_is_traced_to_a_hand_written_triton_kernel():
    pytest.importorskip("triton")
    script = PROGRAMS / "triton_kernels.py"
    done = python_file(script, "cpu", trace="nan,output=stdout", env={"TRITON_INTERPRET": "1"})
    (heading,) = messages(done)
    assert "NaN was made by triton::log_and_double" in heading
    assert f"{script}:{line_of('# the launch', script)}" in done.stderr
    call = find(parse(done.stdout), "triton::log_and_double", "Triton")
    assert re.findall(r"(?:max|nan)=[^\s,]+", call.results) == ["max=1.0986", "nan=1", "max=2"]


@pytest.mark.sweep
def test_a_fault_planted_in_a_compiled_distilgpt2_is_traced_to_its_kernel():
    done = python(
        """
        import torch
        from transformers import AutoModelForCausalLM

        class Faulty(torch.nn.Module):
            def forward(self, x):
                return torch.sqrt(x)  # the fault

        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", n_layer=2).eval()
        model.transformer.h[1].mlp.act = Faulty()
        with torch.no_grad():
            torch.compile(model, fullgraph=True)(torch.arange(8)[None]).logits.argmax()
        """,
        trace="nan,output=stdout,depth=2",
        warm="models",
    )
    (heading,) = messages(done)
    kernel = find(parse(done.stdout, filtered=True), re.search(r"inductor::\w+", heading)[0])
    assert "sqrt" in kernel.op and "nan=" in kernel.results
    assert re.search(r"lines +\S+:\d+\n +return torch.sqrt\(x\)  # the fault", done.stderr)
