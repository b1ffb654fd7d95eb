"""Child processes and distributed jobs."""

from collections import Counter
from pathlib import Path

import pytest
from harness import PROGRAMS, find, messages, names, parse, python, torchrun

LOADER = """
    import os, sys, torch
    class Data(torch.utils.data.Dataset):
        def __len__(self): return 8
        def __getitem__(self, i): return torch.full((3,), float(i)).exp()
    if __name__ == "__main__":
        if len(sys.argv) > 2:
            import torch_simple_trace as st
            st.enable_simple_trace(output=sys.argv[2])
        print(os.getpid())
        for batch in torch.utils.data.DataLoader(
            Data(), 2, num_workers=2, multiprocessing_context=sys.argv[1]
        ):
            batch.tanh()
"""


@pytest.mark.parametrize(
    ("method", "from_environment"),
    [
        ("fork", True),
        ("fork", False),
        ("spawn", True),
        pytest.param("spawn", False, marks=pytest.mark.sweep),
        pytest.param("forkserver", True, marks=pytest.mark.sweep),
        ("forkserver", False),
    ],
)
def test_each_loader_worker_has_its_own_file(method, from_environment):
    if from_environment:
        done = python(LOADER, method, trace="output=t.txt", warm="torch")
    else:
        done = python(LOADER, method, "t.txt", warm="torch")
    assert messages(done) == [] and not list(Path().glob("*.old"))
    main = parse(Path("t.txt").read_text())
    assert {call.pid for call in main} == {int(done.stdout)}
    assert names(main).count("aten::tanh") == 4
    workers = {
        int(path.suffixes[0][1:]): parse(path.read_text()) for path in Path().glob("t.*.txt")
    }
    assert [names(calls).count("aten::exp") for calls in workers.values()] == [4, 4]
    assert all(call.pid == pid for pid, calls in workers.items() for call in calls)


def test_forks_under_load_neither_hang_nor_tear_long_lines():
    done = python(
        """
        import os, threading, torch
        many = [torch.ones(2) for _ in range(200)]
        stop = threading.Event()
        def work():
            while not stop.is_set():
                torch._foreach_neg(many)
        thread = threading.Thread(target=work)
        thread.start()
        for _ in range(10):
            children = []
            for _ in range(3):
                children.append(os.fork())
                if children[-1] == 0:
                    torch._foreach_abs(many)
                    os._exit(0)
            assert all(os.waitpid(child, 0)[1] == 0 for child in children)
        stop.set()
        """,
        trace="norms,depth=1",
        warm="torch",
    )
    calls = parse(done.stdout, filtered=True)
    children = Counter((c.pid, c.index) for c in calls if c.op == "aten::_foreach_abs")
    assert len(children) == 30 and set(children.values()) == {1}


@pytest.mark.quick
def test_reading_values_does_not_spoil_a_childs_thread_pool():
    python(
        """
        import os, signal, torch
        torch.set_num_threads(2)
        x = torch.randn(1_000_000)  # runs on one thread, so only the tracer starts the pool
        if os.fork() == 0:
            signal.alarm(30)
            x.exp()
            os._exit(0)
        assert os.wait()[1] == 0
        """,
        trace="norms",
        warm="torch",
    )


def digests(done):
    return sorted(line for line in done.stdout.splitlines() if line.startswith("weights"))


@pytest.mark.parametrize(
    ("strategy", "collective"),
    [
        pytest.param("ddp", "c10d::allreduce_", marks=pytest.mark.quick),
        ("fsdp", "c10d::_reduce_scatter_base_"),
        ("tensor", "_c10d_functional::all_reduce"),
    ],
)
def test_two_ranks_are_traced_and_reach_the_same_weights(strategy, collective):
    script = PROGRAMS / "distributed_training.py"
    untraced = torchrun(script, strategy, warm="compiler")
    traced = torchrun(script, strategy, trace="norms,hashes,output=run.txt", warm="compiler")
    assert len(digests(traced)) == 2 and digests(traced) == digests(untraced)
    assert messages(traced) == [] and not Path("run.txt").exists()
    assert len(list(Path().glob("run.[0-9]*.txt"))) == 2  # a loader worker for each rank
    for rank in 0, 1:
        calls = parse(Path(f"run.rank{rank}.txt").read_text())
        assert {call.rank for call in calls} == {rank}
        assert "norm=" not in find(calls, collective).results
        assert "bf16" in find(calls, "aten::mm", "CPU").results
        if strategy != "ddp":
            local = [c for c in calls if c.parent and "DTensor" in c.parent.arguments]
            assert any(call.kernel == "CPU" and "norm=" in call.results for call in local)


def test_ranks_are_learnt_from_the_process_group_and_can_be_chosen():
    done = python(
        """
        import os, torch, torch.distributed as dist
        def work(rank):
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
            dist.all_reduce(torch.ones(1))
            dist.destroy_process_group()
        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, nprocs=2)
        """,
        trace="rank=1",
        env={"GLOO_SOCKET_IFNAME": "lo"},
        warm="torch",
    )
    calls = parse(done.stdout)
    assert {call.rank for call in calls} == {1} and "c10d::allreduce_" in names(calls)
