"""A recording that was cut, damaged or starved of disk never gives a clean verdict."""

import os
import random
import shutil
from pathlib import Path

import pytest
from harness import command, python, sampled

TRIALS = int(os.environ.get("TRIALS", "40"))
SEED = int(os.environ.get("SEED", "0"))

# Each argument is a run: its name, the step at which it goes wrong, a limit on its file's size, and
# whether it leaves its last block open, as a process that never gets to close the file does.
RUNS = """
    import os, resource, sys, torch, torch_simple_trace as st
    torch.set_num_threads(1)
    torch.optim.SGD([torch.ones(1)]).step()
    for argument in sys.argv[1:]:
        name, bad_step, limit, stays_open = argument.split(",")
        if os.fork() == 0:
            resource.setrlimit(resource.RLIMIT_FSIZE, (int(limit), int(limit)))
            torch.manual_seed(0)
            for _ in range(1 + int(stays_open)):
                with st.simple_trace(check=True, hashes=True, output=f"{name}/run.trace"):
                    model = torch.nn.Linear(4, 2)
                    optimizer = torch.optim.SGD(model.parameters(), 0.01)
                    for step in range(120 // (1 + int(stays_open))):
                        y = model(torch.randn(3, 4)).square()
                        optimizer.zero_grad()
                        ((-y).sqrt() if step == int(bad_step) else y).mean().backward()
                        optimizer.step()
            __import__("posix")._exit(0)
        assert os.wait()[1] == 0
"""


def record(*runs):
    python(RUNS, *(",".join(map(str, run)) for run in runs), warm="compiler")


def statuses(faulty, healthy="healthy/run.trace"):
    commands = ["check", faulty], ["nan", faulty], ["diff", healthy, faulty]
    return [command(*words, check=False).returncode for words in commands]


def cut(data, draw):
    return data[: draw.choice([draw.randrange(len(data)), draw.randrange(5000)])]


def overwrite(data, draw):
    """Headers are a small part of a file, so they get half of the damage."""
    headers = [0, 256, *(at for at in range(0, len(data), 8) if data[at : at + 4] in STATES)]
    start = draw.choice([draw.randrange(len(data)), draw.choice(headers) + draw.randrange(56)])
    start = draw.choice([start, start, start // 4096 * 4096])
    size = min(draw.choice([1, 1, 4, 16, 100, 4096, 300_000]), len(data) - start)
    old = data[start : start + size]
    new = draw.choice([bytes(size), draw.randbytes(size), bytes([old[0] ^ 1]) + old[1:]])
    return data[:start] + new + data[start + size :]


def remove_a_piece(data, draw):
    start = draw.randrange(len(data))
    return data[:start] + data[start + draw.choice([1, 4096, 262_144]) :]


STATES = b"OPEN", b"SEAL"


@pytest.mark.parametrize("stays_open", sampled([0, 1], ci=[1]))
def test_a_cut_or_damaged_recording_of_a_faulty_run_is_never_clean(stays_open):
    draw = random.Random(SEED + stays_open)
    bad_steps = [0, 30, 59] if stays_open else [0, 60, 119]
    record(
        *((name, -1, -1, stays_open) for name in ("healthy", "twin")),
        *((step, step, -1, stays_open) for step in bad_steps),
    )
    assert statuses("twin/run.trace") == statuses("twin", "healthy") == [0, 0, 0]
    assert (b"OPEN" in Path("twin/run.trace").read_bytes()) == stays_open
    for step in bad_steps:
        assert statuses(f"{step}/run.trace") == [1, 1, 1]
    # A healthy run before it is what a folder could be mistaken for.
    Path("damaged").mkdir()
    shutil.copy("healthy/run.trace", "damaged/run.trace.old")
    seen = set()
    for trial in range(3 * TRIALS):
        whole = Path(f"{draw.choice(bad_steps)}/run.trace").read_bytes()
        harm = draw.choice([cut, overwrite, overwrite, remove_a_piece])
        Path("damaged/run.trace").write_bytes(harm(whole, draw))
        found = statuses(draw.choice(["damaged", "damaged/run.trace"]))
        assert set(found) <= {1, 2, 3}, (trial, harm.__name__, found)
        seen.update(found)
    assert {1, 3} <= seen


@pytest.mark.parametrize("stays_open", [0, 1])
def test_damage_is_no_fault_of_a_healthy_run(stays_open):
    draw = random.Random(SEED + stays_open)
    record(*((name, -1, -1, stays_open) for name in ("healthy", "twin")))
    whole = Path("twin/run.trace").read_bytes()
    second, third = [at for at in range(len(whole)) if whole.startswith(STATES, at)][1:3]
    without_writer = whole[:64] + bytes(32) + whole[96:]
    without_a_block = whole[:second] + whole[third:]
    # A piece that is missing from the last block passes for a cut, which has no checksum to fail.
    harms = (draw.choice([cut, overwrite]) for _ in range(TRIALS))
    for trial, data in enumerate(
        [without_writer, without_a_block, *(harm(whole, draw) for harm in harms)]
    ):
        Path("twin/run.trace").write_bytes(data)
        assert 1 not in statuses("twin/run.trace"), trial


def test_a_faulty_run_that_is_starved_of_disk_is_never_clean():
    draw = random.Random(SEED)
    record(("healthy", -1, -1, 0))
    size = Path("healthy/run.trace").stat().st_size
    runs = [
        (trial, draw.randrange(60), int(size * draw.random() ** 3), draw.randrange(2))
        for trial in range(TRIALS // 2)
    ]
    runs += [(f"header{limit}", 0, limit, 0) for limit in (0, 100, 256, 4096)]
    record(*runs)
    found = [statuses(f"{name}/run.trace") for name, *_ in runs]
    assert {status for each in found for status in each} == {1, 3}, list(
        zip(runs, found, strict=True)
    )
