"""Runs the stress tests and prints their results. Exits with 1 if any of them fails.

Each test runs in its own process with a time limit, so a hang also counts as a failure.
"""

import argparse
import collections
import contextlib
import faulthandler
import mmap
import os
import random
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import stress_memory
import torch
import torch_simple_trace as st
from stress_checks import X, calls_in, check, in_child, status_of

SECONDS_PER_TRIAL = 900  # at full scale
LEAST_SECONDS_PER_TRIAL = 180


@contextlib.contextmanager
def busy_threads(count: int) -> Iterator[None]:
    stop = threading.Event()
    wrong: list[torch.Tensor] = []

    def work() -> None:
        # Without a pause, these threads would hardly ever let the main thread have the GIL.
        while not stop.wait(0.002):
            if (total := X.relu().sum()) != 4:
                wrong.append(total)

    threads = [threading.Thread(target=work) for _ in range(count)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    check(not wrong, "a result changed")


def switching(scale: float) -> str:
    switches = int(scale * 10_000)
    with busy_threads(16):
        for _ in range(switches):
            st.enable_simple_trace(output="run.trace", norms=True)
            X.neg()
            st.disable_simple_trace()
    indexes = collections.defaultdict(list)
    for call in calls_in("run.trace"):
        check(call["returned"], "a call never stepped out")
        indexes[call["tid"]].append(call["index"])
    for each in indexes.values():
        check(sorted(each) == list(range(len(each))), "a thread's indexes have a gap")
    check(len(indexes[os.getpid()]) == switches, "the switching thread's ops are not all there")
    ops = sum(map(len, indexes.values()))
    return f"{switches:,} times on and off; {ops:,} ops on {len(indexes)} threads, all matched"


def kills(scale: float) -> str:
    chance = random.Random(0)
    finished = memoryview(mmap.mmap(-1, 8)).cast("q")

    def victim() -> None:
        st.enable_simple_trace(output="run.trace", norms=True)
        while True:
            X.neg()
            finished[0] += 1

    count, inside, first = max(2, int(scale * 200)), 0, None
    for _ in range(count):
        finished[0] = 0
        pid = in_child(victim)
        while finished[0] == 0:
            time.sleep(0.001)
        time.sleep(chance.uniform(0, 0.05))
        os.kill(pid, signal.SIGKILL)
        status_of(pid)
        calls = calls_in("run.trace")
        check([call["index"] for call in calls] == list(range(len(calls))), "an index is missing")
        check(len(calls) - finished[0] in (0, 1), f"{finished[0]} ops ran, {len(calls)} were kept")
        inside += not calls[-1]["returned"]
        first = first or calls[0]["pid"]
    kept = {calls_in(path)[0]["pid"] for path in Path().iterdir()}
    check(first in kept and len(kept) <= 6, "the wrong runs were kept")
    return f"{count} kills, {inside} inside an op; no op lost; the first run is among {len(kept)}"


def warm_up_torch() -> None:
    """torch sets up each op at its first use, and can itself hang a child that is forked then."""
    bool(X.relu().sum() != 4)
    X.cos()


def early_forks(scale: float) -> str:
    """Forks while other threads run the first traced ops, when the tracer sets up its tables."""

    def child() -> None:
        signal.alarm(60)
        X.cos()
        with st.no_trace():
            X.cos()
        st.disable_simple_trace()

    def parent(seed: int) -> None:
        chance = random.Random(seed)
        output = chance.choice([f"{seed}.trace", f"{seed}.txt"])
        st.enable_simple_trace(output=output, norms=True, hashes=True, nan=chance.random() < 0.5)
        with busy_threads(4):
            time.sleep(chance.uniform(0.001, 0.003))
            statuses = [status_of(pid) for pid in [in_child(child) for _ in range(2)]]
        check(-signal.SIGALRM not in statuses, "a child hung")
        check(statuses == [0, 0], f"the children ended with {statuses}")

    warm_up_torch()
    count = max(2, int(scale * 1000))
    for seed in range(count):
        check(status_of(in_child(lambda: parent(seed))) == 0, f"round {seed} failed")  # noqa: B023
    return f"{count:,} processes forked during their first ops; no child hung"


def forks(scale: float) -> str:
    count = max(2, int(scale * 200))
    warm_up_torch()
    with st.simple_trace(output="run.trace", norms=True, keep="8MB"), busy_threads(4):
        for _ in range(count):
            pid = in_child(X.cos)
            check(status_of(pid) == 0, "a child failed")
            with st.no_trace():
                ops = [call["op"] for call in calls_in(f"run.{pid}.trace") if call["pid"] == pid]
            check(ops == ["aten::cos"], f"a child recorded {ops}")
    check({call["pid"] for call in calls_in("run.trace")} == {os.getpid()}, "a child wrote here")
    files = list(Path().iterdir())
    check(len(files) <= 10, f"there are {len(files)} files")
    check(sum(file.stat().st_size for file in files) <= 8 << 20, "the files outgrew keep")
    return f"{count} forks beside 4 busy threads; each child's ops are whole, in {len(files)} files"


def cuts(scale: float) -> str:
    """Another thread closes all descriptors and then truncates the recording, at random times."""

    def victim(seed: int) -> None:
        chance = random.Random(seed)
        os.dup2(os.open("messages", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
        st.enable_simple_trace(output=f"{seed}.trace", norms=True, keep="256KB")
        X.neg()
        faulthandler.enable(2)

        def harm() -> None:
            os.closerange(3, 4096)
            with Path("checkpoint").open("wb", buffering=0) as checkpoint:
                checkpoint.write(b"weights")
                time.sleep(chance.uniform(0, 0.02))
                os.truncate(f"{seed}.trace", chance.choice([0, 100, 5000]))
                time.sleep(0.01)

        timer = threading.Timer(chance.uniform(0, 0.02), harm)
        with busy_threads(4):
            timer.start()
            while st.using_simple_trace():
                X.neg()
            timer.join()

    count = max(2, int(scale * 200))
    for seed in range(count):
        status = status_of(in_child(lambda: victim(seed)))  # noqa: B023
        check(status == 0, f"the program ended with {status}")
        check(len(Path("messages").read_text().splitlines()) == 1, "there was not just one message")
        check(Path("checkpoint").read_bytes() == b"weights", "the program's file was written to")
    return f"{count} times; one message each, and the program and its file were unharmed"


def full_disk(scale: float) -> str:
    """Imitates a full disk with a limit on file size, because mounting a small disk needs root."""

    def victim(name: str, limit: int) -> None:
        os.dup2(os.open("messages", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        st.enable_simple_trace(output=name, norms=True)
        with busy_threads(4):
            while Path("messages").stat().st_size == 0:
                X.neg()
            time.sleep(0.01)

    chance = random.Random(0)
    count = max(2, int(scale * 20))
    for number in range(count):
        name, limit = (
            f"{number}.{('trace', 'txt')[number % 2]}",
            chance.randrange(300_000, 3_000_000),
        )
        status = status_of(in_child(lambda: victim(name, limit)))  # noqa: B023
        check(status == 0, f"the program ended with {status}")
        check(len(Path("messages").read_text().splitlines()) == 1, "there was not just one message")
        if name.endswith("trace"):
            with warnings.catch_warnings(record=True) as losses:
                warnings.simplefilter("always")
                check(bool(list(st.load(name))), "what was written cannot be read")
            check(any("leave room" in str(loss.message) for loss in losses), "it passes for whole")
    return f"{count} times; one message each, and the program went on"


# The thread is stopped first, since torch aborts at exit if a daemon thread is inside an op.
_ENDING = """
import signal, sys, threading, torch
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
stop = threading.Event()
def work():
    while not stop.is_set():
        torch.ones(4).relu()
threading.Thread(target=work).start()
try:
    print(torch.ones(2).sum().item(), flush=True)
    if sys.argv[1] == "interrupt":
        work()
except KeyboardInterrupt:
    sys.exit(3)
finally:
    stop.set()
"""


def endings(scale: float) -> str:
    chance = random.Random(0)
    count = max(2, int(scale * 20))
    for number in range(count):
        how, expected = (("exit", 0), ("interrupt", 3))[number % 2]
        environment = os.environ | {"SIMPLE_TRACE": "nan,hashes,output=run.trace"}
        words = [sys.executable, "-c", _ENDING, how]
        with subprocess.Popen(
            words, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        ) as program:
            assert program.stdout is not None
            program.stdout.readline()
            if how == "interrupt":
                time.sleep(chance.uniform(0, 0.2))
                program.send_signal(signal.SIGINT)
            errors = program.communicate()[1]
        check(
            program.returncode == expected and not errors,
            f"{how}: {program.returncode}, {errors!r}",
        )
        check(bool(calls_in("run.trace")), "the recording is empty")
    return f"{count} exits and Ctrl-Cs beside a busy thread; each clean, with a readable file"


TRIALS = {
    trial.__name__: trial
    for trial in (
        *stress_memory.TRIALS,
        *(switching, kills, early_forks, forks, cuts, full_disk, endings),
    )
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", nargs="*", help=f"of {', '.join(TRIALS)} (default: all)")
    parser.add_argument("--scale", type=float, default=1, help="of every count, such as 0.01")
    arguments = parser.parse_args()
    with st.simple_trace(output=os.devnull):
        pass  # so that the children find the tracer loaded

    def run(name: str) -> None:
        os.setpgid(0, 0)
        signal.alarm(max(LEAST_SECONDS_PER_TRIAL, int(arguments.scale * SECONDS_PER_TRIAL)))
        start = time.perf_counter()
        outcome = TRIALS[name](arguments.scale)
        print(f"{name}: {outcome} ({time.perf_counter() - start:.0f} s)", flush=True)

    failed = False
    for name in arguments.trials or TRIALS:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            pid = in_child(lambda: run(name))  # noqa: B023
            try:
                status = status_of(pid)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGKILL)
        if status != 0:
            why = "ran out of time" if status == -signal.SIGALRM else f"ended with status {status}"
            print(f"{name}: FAILED, it {why}", flush=True)
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
