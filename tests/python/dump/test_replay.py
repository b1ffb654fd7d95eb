"""Each fault that one of torch's ops caused recurs in its dump's script, without the tracer."""

import re
import sys
from pathlib import Path

import pytest
import torch
from dumps import CANNOT_TELL, DOES_NOT_RECUR, advised, dumps, load, replay
from harness import (
    CPP_EXAMPLES,
    PROGRAMS,
    long_limit,
    python,
    python_file,
    python_with_late_device,
    run,
    sampled,
    torchrun,
)

RULE_TESTS = Path(__file__).parents[1] / "rules"
NAN_CASES = sorted((RULE_TESTS / "nan_cases").glob("*.py"))
NO_REPLAY = {"input": "came in with the data", "uninitialised": "uninitialised memory"}


def dumped(code, *, check=False, warm="compiler"):
    """Runs `code` after `import torch`. Returns its stderr, and its only dump."""
    done = python("import torch\n" + code, trace="dump=dumps", warm=warm, check=check)
    assert len(dumps()) == 1, done.stderr
    return done.stderr, dumps()[0]


@pytest.mark.parametrize("case", NAN_CASES, ids=lambda path: path.stem)
def test_nan_case(case):
    report = python_file(case, trace="dump=dumps", warm="compiler", check=False).stderr
    marker = re.search(r"# origin: aten::(\S+) (\w+)", case.read_text())
    if marker is None:
        assert not Path("dumps").exists() and "simple-trace" not in report
        return
    dump = Path(re.search(r"^  dump +(.*)", report, re.M)[1])
    op, kind = marker.groups()
    if kind in NO_REPLAY:
        assert NO_REPLAY[kind] in report and NO_REPLAY[kind] in replay(dump, status=CANNOT_TELL)
        assert any(torch.is_tensor(one) and not one.isfinite().all() for one in load(dump).values())
    else:
        assert f"The results of aten.{op}." in replay(dump)


@pytest.mark.parametrize(
    ("program", "error"),
    [
        ([PROGRAMS / "sentence_encoder_index_error.py"], "index out of range in self"),
        ([RULE_TESTS / "error_cases/optimizer_state_in_another_order.py", "loop"], "must match"),
        ([RULE_TESTS / "error_cases/optimizer_state_in_another_order.py", "foreach"], "must match"),
    ],
    ids=["index", "optimizer", "foreach"],
)
def test_error_case(program, error):
    python_file(*program, trace="nan,dump=dumps", warm="compiler", check=False)
    [dump] = dumps()
    assert re.search(f"^It raised .*{error}", replay(dump), re.M)


ERRORS = {
    "strides": "torch.ones(4, 6).t().view(24)",
    "overlap": "x = torch.ones(9); x[1:].add_(x[:-1])",
    "expanded": "torch.ones(1).expand(4).add_(1)",
    "dtype": "torch.ones(2).sum(dtype=torch.float8_e5m2).svd()",
    "number": "torch.ones(2, dtype=torch.long).add_(2.5)",
    "complex number": "torch.ones(2).mul_(2j)",
    "leaf": "torch.ones(2, requires_grad=True).add_(1)",
    "view of a leaf": "torch.ones(2, requires_grad=True)[:1].add_(1)",
    "one of several views": "(torch.ones(2, 2, requires_grad=True) * 2).unbind()[1].add_(1)",
    "out with a history": "torch.exp(torch.ones(2, requires_grad=True) * 2, out=torch.ones(2))",
    "inference": "with torch.inference_mode(): x = torch.ones(2)\nx.add_(1)",
    "autocast": "with torch.autocast('cpu'): torch.cat([torch.ones(1).half(), torch.ones(1)])",
    "deterministic": "torch.use_deterministic_algorithms(True)\n"
    "torch.ones(2).put_(torch.tensor([0]), torch.ones(1))",
    "meta": "torch.ones(2) + torch.ones(2, device='meta')",
    "sparse": "torch.eye(3).to_sparse() @ torch.ones(4, 2)",
    "compressed": "torch.eye(3).to_sparse_csr() @ torch.ones(4, 2)",
    "conjugate": "torch.view_as_real(torch.ones(2, dtype=torch.cfloat).conj())",
    "memory format": "torch.ones(2).contiguous(memory_format=torch.channels_last)",
    "factory": "torch.zeros(-1, device='cpu', dtype=torch.half)",
    "optional tensors": "torch.ones(2, 2)[:, torch.tensor([5])]",
    "empty": "torch.ones(0, 3).max(0)",
    "large and in place": "torch.ones(1 << 20).add_(torch.ones(3))",
    "linear algebra": "torch.linalg.cholesky(torch.tensor([[1.0, 2], [2, 1]]))",
    "in a kernel": "torch.multinomial(torch.zeros(3), 1)",
    "in backward": "x = torch.ones(2, requires_grad=True) * 2\n"
    "x.register_hook(lambda grad: grad @ torch.ones(3)); x.sum().backward()",
    "on a thread": "import threading\n"
    "threading.Thread(target=lambda: torch.ones(2) @ torch.ones(3)).start()",
}


@pytest.mark.parametrize("name", ERRORS)
def test_an_error_recurs(name):
    assert "The fault recurs" in replay(dumped(ERRORS[name])[1])


@pytest.mark.quick
def test_the_arguments_are_as_they_were_before_an_op_in_place():
    report, dump = dumped(
        "x = torch.arange(24.0).view(4, 6)\nx.t()[1:, 1].sub_(9).log_().sum().item()\n", check=True
    )
    [(name, saved)] = load(dump).items()
    assert (name, saved.tolist(), saved.stride()) == ("self", [-2, -1, 0, 1, 2], (1,))
    assert not (dump / "model_inputs.pt").exists() and "missing" not in report
    assert "at [0] it is nan, where self is -2.0" in replay(dump)


def test_a_real_interpreter_needs_torch_and_nothing_else():
    _, dump = dumped("torch.ones(2).neg().sqrt().sum().item()")
    replay(dump, warm=None, env={"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"})
    bare = run(sys.executable, "-S", dump / "replay.py", check=False)
    assert bare.returncode == CANNOT_TELL and "no replay without torch" in bare.stdout


def test_dtypes_strides_and_other_arguments_survive():
    _, dump = dumped(
        "x = torch.zeros(2, 3, 4, 5, dtype=torch.bfloat16).permute(0, 3, 1, 2)[:, ::2]\n"
        "torch.div(x, torch.zeros(4, dtype=torch.uint8), rounding_mode='floor').argmax()"
    )
    saved = load(dump)
    assert list(saved) == ["self", "other", "rounding_mode"] and saved["rounding_mode"] == "floor"
    assert (saved["self"].dtype, saved["self"].stride()) == (torch.bfloat16, (60, 2, 20, 5))
    assert saved["other"].dtype == torch.uint8
    replay(dump)


@pytest.mark.parametrize("generator", ["None", "torch.Generator().manual_seed(5)"])
def test_random_numbers_repeat(generator):
    report, dump = dumped(
        "torch.manual_seed(1); torch.rand(7)\n"
        f"torch.zeros(9000).half().normal_(0, 2e4, generator={generator}).max().item()"
    )
    box = re.search(r"inf=\d+ (in \[\d+:\d+\])", report)[1]
    assert f" Inf {box}" in replay(dump)


def test_of_a_long_foreach_op_only_the_guilty_item_is_saved():
    _, dump = dumped(
        "xs = [torch.full([100_000], 3.0 - (n == 17) * 4) for n in range(40)]\n"
        "torch.stack(torch._foreach_sqrt(xs)).sum().item()"
    )
    [saved] = load(dump)["self"]
    assert saved[0] == -1
    replay(dump)


def test_an_op_on_a_negated_view_is_the_origin():
    _, dump = dumped("torch.tensor([1 + 1j, 1 - 2j]).conj().imag.log().sum().item()")
    assert load(dump)["self"].is_neg() and "at [0] it is nan, where self is -1.0" in replay(dump)


def test_a_mended_input_exits_with_0():
    _, dump = dumped("torch.ones(2).neg().sqrt().sum().item()")
    torch.save({"self": torch.ones(2)}, dump / "inputs.pt")
    assert "without the fault" in replay(dump, status=DOES_NOT_RECUR)


def test_the_programs_text_stays_text():
    text = "''' + open('owned', 'w').name + \"\"\" \\ \n\u00e9 {}"
    _, dump = dumped(
        f"Named = type({text!r}, (torch.nn.Module,), "
        f"dict(forward=lambda self, x, note: torch.div(x, x, rounding_mode={text!r})))\n"
        f"with torch.profiler.record_function({text!r}): Named()(torch.ones(2), note={text!r})"
    )
    assert load(dump)["rounding_mode"] == load(dump, "model_inputs.pt")["kwargs"]["note"] == text
    assert "open('owned', 'w')" in replay(dump)
    assert not list(Path().rglob("owned"))


@pytest.mark.parametrize(
    ("start", "warm"),
    sampled([("fork", "compiler"), ("spawn", None), ("forkserver", None)], ci=["fork"]),
)
def test_a_loader_workers_op_is_dumped_by_its_parent(start, warm):
    program = PROGRAMS / "loader_with_a_silent_clip.py"
    report = python_file(program, start, "batched", trace="dump=dumps", warm=warm).stderr
    [dump] = dumps()
    assert re.search(r"aten::div.Tensor \(#\w*process-2/\d+\)", report)
    assert load(dump)["other"] == 0
    replay(dump)


def test_so_is_its_error():
    _, dump = dumped(
        "class Rows(torch.utils.data.Dataset):\n"
        "    def __len__(self): return 8\n"
        "    def __getitem__(self, n): return torch.ones(3 + (n == 5))\n"
        "torch.multiprocessing.set_start_method('fork')\n"
        "list(torch.utils.data.DataLoader(Rows(), 2, num_workers=2))",
    )
    assert [len(row) for row in load(dump)["tensors"]] == [3, 4]
    replay(dump)


def test_a_cpp_program():
    run(CPP_EXAMPLES / "training", trace="dump=dumps")
    assert "The results of aten.log." in replay(dumps()[0])


def test_each_rank_has_its_own_and_a_collective_has_no_replay():
    torchrun(
        PROGRAMS / "distributed_training.py", "ddp", "fault", trace="dump=dumps", warm="compiler"
    )
    received, made = (next(Path("dumps").glob(f"rank{rank}-*")) for rank in (0, 1))
    assert load(made, "model_inputs.pt")["args"][0].shape == (4, 8)
    replay(made)
    assert re.search(r"NaN and .*through a collective", replay(received, status=CANNOT_TELL), re.S)


@long_limit
def test_a_fused_kernel_has_its_tensors_and_no_replay():
    python_file(PROGRAMS / "compiled_fault.py", "fault", trace="dump=dumps", warm="compiler")
    [dump] = dumps()
    assert "fused or hand-written kernel" in replay(dump, status=CANNOT_TELL)
    tensors = [one for one in load(dump).values() if torch.is_tensor(one)]
    assert any(one.shape == (4, 8) and one.any() for one in tensors)
    assert all(one.isfinite().all() for one in tensors)
    assert load(dump, "model_inputs.pt")["args"][1] == -1


def test_a_custom_op_has_its_tensors_and_no_replay():
    report, dump = dumped(
        "@torch.library.custom_op('mine::root', mutates_args=())\n"
        "def root(x: torch.Tensor) -> torch.Tensor:\n"
        "    y = torch.zeros_like(x)\n"
        "    y.numpy()[:] = float('nan')\n"
        "    return y\n"
        "root(torch.ones(3)).sum().item()",
        warm="compiler",
    )
    assert "no replay" in report and "There is no replay" in replay(dump, status=CANNOT_TELL)
    assert load(dump)["x"].tolist() == [1, 1, 1]


def test_an_error_that_no_op_raised_has_no_dump():
    program = RULE_TESTS / "error_cases/gan_step_before_backward.py"
    report = python_file(program, trace="dump=dumps", warm="compiler", check=False).stderr
    assert "none, because no op raised" in report and not Path("dumps").exists()


@pytest.mark.parametrize("foreach", [False, True])
def test_a_large_op_in_place_is_kept_if_its_inputs_look_risky(foreach):
    _, dump = dumped(
        "layer = torch.nn.Linear(1000, 1000, bias=False)\n"
        f"optimizer = torch.optim.Adam(layer.parameters(), eps=0, foreach={foreach})\n"
        "layer(torch.arange(1000.0)).sum().backward(); optimizer.step()"
    )
    assert "1000 NaN and 0 Inf in [:, 0]" in replay(dump)


def test_an_op_that_was_thought_safe_has_the_values_that_it_left():
    report, dump = dumped(
        "x = torch.ones(9000); x.numpy()[7] = float('nan'); x.mul_(2).sum().item()"
    )
    assert "outside the dispatcher" in report and "the values that the op left" in report
    assert load(dump)["self"][7].isnan()


def test_another_large_op_in_place_needs_the_second_run_that_the_report_gives():
    report, dump = dumped("torch.full([3_000_000], -1.0).acosh_().sum().item()")
    assert "self has no values, because the op overwrote it" in report
    assert load(dump)["self"].is_meta and advised(report) in replay(dump, status=CANNOT_TELL)
    again = python_file("script.py", trace=f"dump=again,{advised(report)}", warm="torch")
    [asked] = dumps("again")
    assert "run again" not in again.stderr
    assert load(asked)["self"].eq(-1).all()
    replay(asked)


def test_an_accelerators_arguments_outlast_later_writes():
    python_with_late_device("""
        x = torch.tensor([4.0, -1.0, 9.0, 7.0]).to("late")
        with st.simple_trace(dump="dumps"):
            root = x[:3].sqrt()
            x.fill_(1)
            root.sum().item()
    """)
    [dump] = dumps()
    assert load(dump)["self"].tolist() == [4, -1, 9]
    assert "python replay.py cpu" in replay(dump, status=CANNOT_TELL)
    replay(dump, "cpu")


@pytest.mark.parametrize(
    "program",
    [
        """
small, tiny = torch.tensor([[1e-10], [1e-42]])
torch.set_flush_denormal(True)
(small / tiny).item()
""",
        """
torch.use_deterministic_algorithms(True)
torch.backends.cuda.enable_flash_sdp(False), torch.backends.cuda.enable_math_sdp(False)
torch.nn.functional.scaled_dot_product_attention(*[torch.ones(1, 1, 2, 8)] * 3)
""",
        """
ones, parts = [torch.ones(200_000)] * 3, [torch.full((200_000,), float(i != 1)) for i in range(3)]
torch._foreach_addcdiv(ones, ones, parts, torch.tensor([1.0, 2, 3]))[1].sum().item()
""",
    ],
    ids=["denormals", "attention", "tensor of scalars"],
)
def test_the_fault_recurs_under_the_runs_own_settings(program):
    assert "This torch refuses" not in replay(dumped(program)[1])
