"""What `dump=` keeps, when it lets go, and what it does when it cannot write."""

import collections
import gc
import pickle
import re
import textwrap
import types
import weakref
from pathlib import Path

import pytest
import torch
import torch_simple_trace as st
from dumps import advised, dumps, load
from harness import messages, python, python_with_late_device
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

PRELUDE = "import torch, torch_simple_trace as st; from torch import nn\n"
ROOT_MODEL = """
class Root(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.root = nn.Parameter(torch.ones(1)), torch.sqrt

    def forward(self, x, **others):
        return self.root(x * self.scale).sum()
"""


def script(code, trace="dump=dumps", warm="torch", **options):
    return python(PRELUDE + ROOT_MODEL + textwrap.dedent(code), trace=trace, warm=warm, **options)


def masked_training(steps, watch=lambda *tensors: None):
    torch.manual_seed(0)
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        batch = torch.randn(2, 5, 8)
        logs = model(batch, nn.Transformer.generate_square_subsequent_mask(5)).relu_().log()
        logs.nan_to_num(neginf=0).sum().detach()
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        watch(batch, logs)
    return list(model.parameters())


@pytest.mark.quick
def test_a_healthy_run_writes_nothing_and_changes_nothing(recorded, capfd):
    plain = masked_training(3)
    with recorded(check=True) as without:
        masked_training(3)
    Path("run.trace").unlink()
    with recorded(dump="dumps") as calls:
        traced = masked_training(3)
    assert all(map(torch.equal, plain, traced))
    assert [call["op"] for call in calls] == [call["op"] for call in without]
    assert not Path("dumps").exists() and capfd.readouterr().err == ""


def test_no_tensor_of_the_programs_is_kept_alive():
    earlier = []

    def watch(*tensors):
        gc.collect()
        assert all(tensor() is None and storage.expired() for tensor, storage in earlier)
        earlier.extend((weakref.ref(t), StorageWeakRef(t.untyped_storage())) for t in tensors)

    with st.simple_trace(dump="dumps"):
        masked_training(3, watch)
    assert len(earlier) == 6


def test_an_accelerators_tensors_are_let_go_by_the_next_step():
    python_with_late_device("""
        from torch.multiprocessing.reductions import StorageWeakRef

        with st.simple_trace(dump="dumps"):
            st.step(0)
            x = torch.ones(4).to("late")
            storage = StorageWeakRef(x.untyped_storage())
            x = x.neg()
            assert not storage.expired() and backend.late_waits() == 0
            st.step(1)
            x.neg()
            assert storage.expired()
    """)


def test_copies_stay_within_the_budget():
    done = script("""
        import resource

        def peak():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10

        x = torch.full([25 << 20], -1.0)
        x.sqrt().sum()
        before = peak()
        for line in range(12):
            exec("\\n" * line + "x.sqrt().sum()")
        print(peak() - before)
        x.log().sum().item()
    """)
    assert 300 < int(done.stdout) < 512
    assert load(dumps()[0])["self"].shape == (25 << 20,)


@pytest.mark.quick
def test_the_batch_is_saved_as_the_model_got_it():
    script("""
        import collections, dataclasses

        @dataclasses.dataclass
        class Extra:
            ids: torch.Tensor

        class Shifted(Root):
            def forward(self, x, **others):
                return super().forward(x.sub_(2))

        model = nn.DataParallel(Shifted())
        model(torch.full([3], 9.0)).item()
        tokens = collections.UserDict(mask=torch.tensor([True]))
        more = [tokens, 1.5, None, print]
        model(torch.arange(3.0), extra=Extra(torch.arange(2)), more=more).item()
    """)
    saved = load(dumps()[0], "model_inputs.pt")
    assert saved["args"][0].tolist() == [0, 1, 2] and saved["kwargs"]["extra"]["ids"][1] == 1
    assert saved["kwargs"]["more"] == [{"mask": True}, 1.5, None, "<builtin_function_or_method>"]


@pytest.mark.parametrize(
    "change",
    [
        "",
        "model.compile(backend='aot_eager')",
        "model.root = lambda x: checkpoint(torch.sqrt, x, use_reentrant=True)",
        "model.root = lambda x: checkpoint(torch.sqrt, x, use_reentrant=False)",
        "call = lambda x: model(x) if x[0] > 2 else ThreadPoolExecutor().submit(model, x).result()",
    ],
    ids=["eager", "compiled", "reentrant", "checkpoint", "threads"],
)
def test_a_backward_op_gets_the_batch_of_its_own_forward_pass(change):
    code = f"""
        from concurrent.futures import ThreadPoolExecutor
        from torch.utils.checkpoint import checkpoint

        model = call = Root()
        with torch.no_grad():
            model(torch.ones(2)), model(torch.ones(2))  # training will count its steps afresh
        {change}
        sum(call(torch.tensor([n + 1.0, n != 1])) for n in range(3)).backward()
        model.scale.data.sub_(model.scale.grad)
    """
    assert "model_inputs.pt has the inputs of Root" in script(code, warm="compiler").stderr
    saved = load(dumps()[0], "model_inputs.pt")
    assert (saved["module"], saved["args"][0].tolist()) == ("Root", [2, 0])


def test_a_dump_says_if_another_call_at_its_line_may_have_done_the_harm():
    done = script("torch.stack([torch.tensor([n]).log() for n in (-1.0, -2.0)])[1].item()")
    assert "the statistics cannot tell whose did the harm" in done.stderr


def test_each_skipped_batch_from_a_worker_gets_its_own_sample():
    code = """
        import time

        class Logs(torch.utils.data.Dataset):
            def __len__(self):
                return 4

            def __getitem__(self, n):
                return torch.tensor([-n - 1.0, 1]).log()

        torch.multiprocessing.set_start_method("fork")
        for batch in torch.utils.data.DataLoader(Logs(), num_workers=1):
            time.sleep(0.1)  # the worker runs ahead
            try:
                batch.sum().item()
            except st.NonFiniteError as error:
                print(error.origin.call["inputs"][0]["min"])
    """
    assert script(code, trace="nan=raise,dump=dumps").stdout == "-1.0\n-2.0\n-3.0\n-4.0\n"
    assert sorted(load(dump)["self"][0].item() for dump in dumps()) == [-4, -3, -2, -1]


def test_an_error_that_is_raised_again_is_not_blamed_on_a_retry():
    code = """
        table, batch = nn.Embedding(5, 2), torch.tensor([[1, 77], [3, 88]])
        try:
            table(batch)
        except IndexError:
            try:
                table(batch[1])
            except IndexError:
                pass
            raise
    """
    assert "same error" not in script(code, check=False).stderr
    assert load(dumps()[0])["indices"].tolist() == [[1, 77], [3, 88]]


def test_no_other_calls_batch_stands_in_for_a_direct_forward():
    done = script("""
        model = Root()
        model(torch.ones(2))
        model.forward(-torch.ones(2)).item()
    """)
    assert "the model's inputs are missing" in done.stderr
    assert not (dumps()[0] / "model_inputs.pt").exists()


def test_an_origin_many_steps_before_its_harm_is_kept():
    script("""
        roots = []
        for step in range(20):
            st.step(step)
            roots.append(torch.tensor([2.5 - step]).sqrt())
        torch.cat(roots).sum().item()
    """)
    assert load(dumps()[0])["self"] == -0.5


def test_one_that_was_dropped_is_saved_by_the_second_run():
    code = """
        roots = []
        for step in range(20):
            st.step(step)
            roots.append(torch.tensor([2.5 - step]).sqrt())
        roots[9].item()
    """
    report = script(code).stderr
    assert "none: its tensors had not been kept" in report and not Path("dumps").exists()
    script(code, trace=f"dump=dumps,{advised(report)}")
    assert load(dumps()[0])["self"] == -6.5


SKIPPING = """
    model = Root()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
    for number in range(40):
        batch = torch.full([4, 2], number + 1.0)
        batch[number % 4] *= -1 if number % 2 else 1
        optimizer.zero_grad()
        try:
            model(batch).backward()
        except st.NonFiniteError as error:
            print(number, error.origin.call["outputs"][0]["nonfinite_box"][0][0])
            continue
        optimizer.step()
    assert model.scale.isfinite().all()
    torch.ones(2) @ torch.ones(3)
"""


def test_a_loop_skips_bad_batches_and_dumps_are_bounded_but_for_the_fatal_one():
    done = script(SKIPPING, trace="nan=raise,dump=dumps", warm="compiler", check=False)
    assert done.stdout.splitlines() == [f"{number} {number % 4}" for number in range(1, 40, 2)]
    batches = [load(dump, "model_inputs.pt")["args"][0] for dump in Path("dumps").glob("sqrt-*")]
    assert sorted(batch.max().item() for batch in batches) == list(range(2, 22, 2))
    assert len(dumps()) == 11 and dumps()[0].name.startswith("dot-")


@pytest.mark.quick
def test_the_error_has_the_origin_that_find_first_nan_gives():
    model, x = nn.Sequential(nn.Identity(), nn.LogSoftmax(0)), torch.full([2], 3e38)
    model[0].forward = lambda x: x * 2
    expected = st.find_first_nan(model, x)
    with pytest.raises(st.NonFiniteError) as caught, st.simple_trace(nan="raise"):
        model(x).sum().item()
    for error in caught.value, pickle.loads(pickle.dumps(caught.value)):
        assert isinstance(error.origin, st.NanOrigin) and str(error.origin) == str(error)
        for field in "op", "module", "file", "line", "kind", "cause":
            assert getattr(error.origin, field) == getattr(expected, field) is not None


NAN = "torch.full([100_000], -1.0).log().sum().item(); print('went on')"


def test_runs_never_overwrite_each_other_and_a_full_folder_is_left_alone():
    for _ in range(2):
        script(NAN)
    assert [re.sub(r"-\d+", "", dump.name) for dump in dumps()] == ["log", "log.2"]
    for number in range(98):
        Path(f"dumps/{number}").mkdir()
        Path(f"dumps/{number}/replay.py").touch()
    assert "holds 100 dumps already" in script(NAN).stderr and len(dumps()) == 100


def test_a_failed_write_spares_the_program_and_leaves_nothing():
    done = script(
        "import resource, signal; signal.signal(signal.SIGXFSZ, signal.SIG_DFL)\n"
        f"resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))\n{NAN}\n"
        "torch.ones(1).neg().sqrt().item()"
    )
    assert done.stdout == "went on\n" and "none: cannot write to" in done.stderr
    assert [dump.name.partition("-")[0] for dump in dumps()] == ["sqrt"]


def test_the_folder_may_have_any_name_and_stays_where_it_was():
    script(f"import os; os.mkdir('other'); os.chdir('other'); {NAN}", trace="dump='a b/é,1'")
    assert len(dumps("a b/é,1")) == 1


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"dump": "file/below"}, "is not a writable folder"),
        ({"dump": True}, "name a folder"),
        ({"at": 5}, "add dump=FOLDER"),
        ({"dump": "dumps", "at": "log"}, "give a call's index"),
        ({"dump": "dumps", "at": range(33)}, "at most 32"),
        ({"stop": -1}, "use nan, or give a call's index"),
    ],
    ids=str,
)
def test_bad_options_are_refused(options, complaint):
    Path("file").touch()
    with pytest.raises(ValueError, match=complaint):
        st.enable_simple_trace(**options)
    assert not st.using_simple_trace()


def test_an_ignored_line_and_a_hint_have_no_dump():
    done = script(f"{NAN}\ntorch.ones(0).mean().item()", trace="dump=dumps,ignore=script.py:10")
    assert [message.split()[1] for message in messages(done)] == ["Hint:"]
    assert not Path("dumps").exists()


def test_a_dump_holds_nothing_from_outside_its_tensors():
    data = torch.arange(1000.0, 1100.0)
    data[90] = 0
    with st.simple_trace(dump="dumps"):
        (data[15:17] / data[90:92]).sum().item()
    saved = load(dumps()[0])
    storage = torch.empty(0).set_(saved["self"].untyped_storage())
    assert set(storage.tolist()) == {0, 1015, 1016, 1091}
    assert (saved["self"].tolist(), saved["other"].tolist()) == ([1015, 1016], [0, 1091])


def test_no_input_of_the_model_is_lost_without_a_remark(capfd):
    class Model(nn.Module):
        def forward(self, edges, extra, cache):
            return sum(value.log().sum() for value in edges.values())

    keys = ("a", "b"), ("b", ("c", 1)), b"x", b"y", object(), (object(),), "n\0a", "n\0b"
    edges = {key: torch.full([1], number - 1.0) for number, key in enumerate(keys)}
    with st.simple_trace(dump="dumps"):
        Model()(edges, types.SimpleNamespace(mask=torch.ones(1)), collections.deque()).item()
    saved, extra, _ = load(dumps()[0], "model_inputs.pt")["args"]
    assert list(saved.values()) == list(edges.values()) and list(saved)[:2] == list(keys[:2])
    assert extra == {"mask": 1} and "deque cannot be saved" in capfd.readouterr().err
