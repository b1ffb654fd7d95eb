"""`simple-trace ops`, and the tests that it writes, on the CPU and on the example's backend."""

import collections
import json
import re
from pathlib import Path
from unittest.mock import ANY

import pytest
import torch
import torch_simple_trace as st
from harness import (
    command,
    findings,
    interpreter,
    link_examples,
    messages,
    python,
    python_file,
    run,
)
from torch import nn

YOUNG = {"PYTHONPATH": "examples", "OPS_DEVICE": "young"}


def ops_in(path="run.trace"):
    return json.loads(command("ops", path, "--json").stdout)["ops"]


def outcomes(*arguments, env=None):
    """Runs the written tests, and returns the ops of those with each outcome."""
    words = (
        interpreter("compiler"),
        "-m",
        "pytest",
        "test_ops.py",
        "-v",
        "--tb=line",
        "-p",
        "no:simple_trace",
    )
    done = run(
        *words, *arguments, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"} | (env or {}), check=False
    )
    found = collections.defaultdict(set)
    for op, outcome in re.findall(r"^test_ops.py::test_op\[(.*?)-.*\] ([A-Z]+)", done.stdout, re.M):
        found[outcome].add(op)
    assert found, done.stdout + done.stderr
    return found


@pytest.mark.quick
def test_signatures_differ_by_dtype_shape_strides_and_arguments(recorded):
    x = torch.ones(4, 4)
    variants = [x, x, x + 1, x.t(), x.double(), torch.ones(3)]
    with recorded(norms=True) as calls:
        for variant in variants:
            variant.neg()
        x.add(x, alpha=2), x.add(x, alpha=3), x.matmul(x)
    ops = ops_in()
    counts = {
        name: sorted(op["calls"] for op in ops if op["op"] == name)
        for name in ("aten::neg", "aten::add.Tensor")
    }
    assert counts == {"aten::neg": [1, 1, 1, 3], "aten::add.Tensor": [1, 1]}
    assert sum(op["calls"] for op in ops) == len(calls)
    (matmul,) = (op for op in ops if op["op"] == "aten::matmul")
    assert (matmul["how"], matmul["into"]) == ("decomposed", ["aten::mm"])
    assert matmul["inputs"] == [{"dtype": "float32", "shape": [4, 4], "device": "cpu"}] * 2
    assert matmul["total_ns"] == next(c["duration_ns"] for c in calls if c["op"] == "aten::matmul")
    assert next(op["how"] for op in ops if op["op"] == "aten::mm") == "kernel"
    assert (
        "decomposed  aten::matmul(f32[4,4]@cpu, f32[4,4]@cpu) into aten::mm\n"
        in command("ops", "run.trace").stdout
    )


def test_on_a_backend_ops_run_on_a_kernel_decompose_or_fall_back():
    link_examples()
    done = python_file(
        "examples/young_backend.py", "young", trace="norms,output=run.trace", warm="torch"
    )
    assert messages(done) == []
    hows = {(op["op"], op["how"]) for op in ops_in() if "young" in json.dumps(op["inputs"])}
    assert hows >= {
        ("aten::tanh", "kernel"),
        ("aten::addmm", "decomposed"),
        ("aten::addmm.out", "fallback"),
    }
    assert {op["how"] for op in ops_in() if op["op"] == "aten::addmm.out"} == {"fallback"}
    command("ops", "run.trace", "--tests", "test_ops.py")
    found = outcomes("-p", "young_backend", env=YOUNG)
    assert found["FAILED"] == {"aten.tanh"} and "aten.addmm.out" in found["PASSED"]


def test_a_young_backend_has_exact_statistics_at_any_size():
    link_examples()
    done = python(
        """
        import torch, young_backend, torch_simple_trace as st
        x = torch.randn(300, 200)
        x[7, :3] = -100
        for device in "cpu", "young":
            moved = x.to(device)
            with st.simple_trace(rows=True, nan=True, output=f"{device}.trace"):
                (moved.t() + 50).sqrt().sum().item()
        """,
        env=YOUNG,
        warm="torch",
    )
    assert done.stderr.count("NaN was made by aten::sqrt") == 2 == len(messages(done))
    cpu, young = (
        [c["outputs"][0] for c in st.load(f"{name}.trace") if c["op"] == "aten::sqrt"]
        for name in ("cpu", "young")
    )
    assert young == [cpu[0] | {"device": "young:0", "id": ANY}] and cpu[0]["nan"] == 3
    assert findings("young.trace")[0]["cause"] == findings("cpu.trace")[0]["cause"]


def test_the_tests_of_a_gpt2_step_pass_on_the_cpu_and_find_only_the_wrong_kernel():
    from transformers import GPT2Config, GPT2LMHeadModel

    link_examples()
    model = GPT2LMHeadModel(
        GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=99, n_positions=16)
    )
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.randint(99, (2, 16))
    with st.simple_trace(norms=True, output="run.trace"):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    command("ops", "run.trace", "--tests", "test_ops.py")
    assert "simple_trace" not in Path("test_ops.py").read_text()
    on_cpu = outcomes()
    assert on_cpu.keys() == {"PASSED"}
    assert on_cpu["PASSED"] >= {"aten.embedding", "aten.nll_loss_forward", "aten.bernoulli_.float"}
    assert outcomes("-p", "young_backend", env=YOUNG)["FAILED"] == {"aten.tanh"}


def test_arguments_of_every_kind_are_rebuilt_and_text_stays_text(op_library):
    library = op_library("ops_test")
    library.define("say(Tensor x, str text) -> Tensor")
    library.impl("say", lambda x, text: x.clone(), "CPU")
    x, index = torch.randn(6, 5), torch.tensor([4, 2, 3])
    with st.simple_trace(norms=True, output="run.trace"):
        torch.ops.ops_test.say(x, "'''\nimport os; os.mkdir('ran') # é \\")
        x.t()[index, 1:].masked_fill(x[:3] > 0, -float("inf")).to(torch.bfloat16)
        torch.div(index, index, rounding_mode="floor"), x.cfloat() * 2j, x.to_sparse().to_dense()
        torch.zeros(1, 2, 3, 4).contiguous(memory_format=torch.channels_last)
        nn.functional.cross_entropy(x, torch.tensor([-100, 1, 4, 0, -100, 2]))
        torch.arange(7, dtype=torch.int16), x[2:].as_strided([2], [1], 25)
        torch._foreach_mul_([x, x.clone()], 0.5), x.sum().item()
        x.to("meta").neg(), torch.empty(0).set_(x.untyped_storage())
        with pytest.raises(RuntimeError):
            x.mm(x)
    command("ops", "run.trace", "--tests", "test_ops.py")
    found = outcomes()
    assert found.keys() == {"PASSED", "SKIPPED"} and found["SKIPPED"] == {"ops_test.say"}
    assert not Path("ran").exists() and "aten.mm" not in found["PASSED"]
    assert '"dtype":"int64","shape":[3],"range":[2.0,4.0,' in Path("test_ops.py").read_text()


def test_bad_requests_are_refused_with_a_remedy(recorded):
    with recorded():
        torch.ones(2)
    whole = Path("run.trace").read_bytes()
    assert (
        "give --tests another name"
        in command("ops", "run.trace", "--tests", "run.trace", check=False).stderr
    )
    assert Path("run.trace").read_bytes() == whole
    assert (
        "cannot write to" in command("ops", "run.trace", "--tests", "no/t.py", check=False).stderr
    )
    assert "without 'norms'" in command("ops", "run.trace", "--tests", "test_ops.py").stderr
    with st.simple_trace(shapes=False, output="bare.trace"):
        torch.ones(2)
    done = command("ops", "bare.trace", check=False)
    assert done.returncode == 2 and "without 'shapes'" in done.stderr


def test_subtly_wrong_kernels_fail_and_another_order_of_ties_passes():
    link_examples()
    x = torch.randn(40, 50)
    with st.simple_trace(norms=True, output="run.trace"):
        x.masked_fill(x > 1, -float("inf")).softmax(1), x.relu().topk(30), x.sort(0)
        torch.empty(8, 64, 64).bernoulli_(0.9).normal_().uniform_()
    command("ops", "run.trace", "--tests", "test_ops.py")
    Path("conftest.py").write_text("""
import torch, young_backend

def topk(x, k, dim=-1, *_):
    values, indexes = x.cpu().flip(dim).sort(dim=dim, descending=True, stable=True)
    return values[:, :k].to("young"), (x.shape[dim] - 1 - indexes[:, :k]).to("young")

def sort(x, dim=-1, *_):
    return x.cpu().sort(dim).values.to("young"), x.cpu().argsort(dim).flip(dim).to("young")

def uniform(x, *_, **__):
    return x.copy_(torch.rand(x.shape, dtype=torch.float64))

kernels = torch.library.Library("aten", "IMPL", "PrivateUse1")
kernels.impl("topk", topk)
kernels.impl("uniform_", uniform)
kernels.impl("sort", sort)
kernels.impl("_softmax", lambda x, dim, _: x.cpu().nan_to_num(neginf=0).softmax(dim).to("young"))
kernels.impl("bernoulli_.float", lambda x, *_, **__: x.copy_(torch.ones(x.shape)))
kernels.impl("normal_", lambda x, *_, **__: x.copy_(torch.zeros(x.shape)))
""")
    found = outcomes(env=YOUNG)
    assert found["FAILED"] == {
        "aten._softmax",
        "aten.bernoulli_.float",
        "aten.normal_",
        "aten.sort",
    }
    assert found["PASSED"] >= {"aten.topk", "aten.uniform_"}


def test_unwritten_results_and_indexes_that_must_fit_do_not_fail_the_cpu_against_itself():
    torch.manual_seed(0)
    with st.simple_trace(norms=True, output="run.trace"):
        for n in range(3, 9):
            scores = torch.randn(20 + n, 3, 6, requires_grad=True).log_softmax(2)
            labels = torch.randint(1, 6, (3, 5))
            nn.functional.ctc_loss(scores, labels, [20 + n, 15, 12], [5, 3, 4]).backward()
            rows, columns, values = torch.arange(n + 1), torch.arange(n), torch.randn(n)
            torch.sparse_csr_tensor(rows, columns, values, (n, n)) @ torch.randn(n, 2)
            torch.sparse_coo_tensor([[0] * n, [9999] * n], values, (1, 10_000)).to_dense()
            nn.EmbeddingBag(9, 2)(columns, torch.tensor([0, 2])).sum().backward()
    command("ops", "run.trace", "--tests", "test_ops.py")
    found = outcomes()
    assert found.keys() == {"PASSED", "SKIPPED"} and "aten._ctc_loss" in found["PASSED"]
