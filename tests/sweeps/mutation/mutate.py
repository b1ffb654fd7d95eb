"""Measures `simple-trace diff` on correct pairs of runs, and on pairs with one planted fault.

It prints each miss and then the counts, and exits with 1 if they fall short of the targets.
"""

import argparse
import contextlib
import itertools
import json
import random
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from architectures import ARCHITECTURES
from edits import FAULTS, HARMLESS
from subjects import PROGRAMS
from trials import CHANGED_WEIGHT, Pair, Trial, UnfitError
from variations import VARIATIONS

LEAST_SHARE_PLACED = 0.95
MOST_SHARE_DOUBTED = 0.02
MOST_DRAWS = 40


def draw_pairs(asked: argparse.Namespace, folder: Path) -> Iterator[Pair]:
    """The kinds take turns, and each is tried on programs drawn at random until it fits one."""
    chance = random.Random(asked.seed)
    programs = [program for program in PROGRAMS if program[0] in asked.models]
    variations = [name for name in VARIATIONS if name not in asked.without]
    correct: list[tuple[str, str | None]] = [(name, None) for name in variations]
    correct += [("the same", edit) for edit in HARMLESS]
    faulty: list[tuple[str, str | None]] = [
        (name, fault if VARIATIONS[name].keeps_modules else CHANGED_WEIGHT)
        for name in variations
        for fault in [*FAULTS, CHANGED_WEIGHT][:: 1 if VARIATIONS[name].keeps_modules else 3]
    ]

    def pairs_of(kinds: list[tuple[str, str | None]]) -> Iterator[Pair]:
        chance.shuffle(kinds)
        for variation, change in itertools.cycle(kinds):
            fitting = [program for program in programs if program[1] in VARIATIONS[variation].tasks]
            for _ in range(MOST_DRAWS if fitting else 0):
                seed = chance.randrange(2**31)
                trial = Trial(chance.choice(fitting), variation, change, seed, folder / str(seed))
                with contextlib.suppress(UnfitError):
                    pair = trial.pair()
                    yield pair
                    if pair.modules or not pair.differs:
                        break

    for kinds, count in (faulty, asked.faults), (correct, asked.correct):
        pairs = pairs_of(kinds)
        while count > 0:
            pair = next(pairs)
            count -= bool(pair.modules) or not pair.differs
            yield pair


def is_placed(pair: Pair, difference: Any) -> bool:
    """A name begins with a class, and may go on into helpers that the model does not list."""
    for name in filter(None, [*(difference[s]["module"] for s in "ab"), difference["parameter"]]):
        root, _, path = name.removeprefix("OptimizedModule.").partition(".")
        path = f"{pair.roots.get(root, '')}.{path}".strip(".")
        while path not in pair.paths:
            path = path.rpartition(".")[0]
        if path in pair.modules:
            return True
    return False


def judge(pair: Pair, program: Path) -> tuple[str, str]:
    """Returns the kind of pair and the outcome, and prints a miss."""
    command: list[str | Path] = [program, "diff", pair.folder / "a.trace", pair.folder / "b.trace"]
    command += ["--json"] if pair.rtol is None else ["--json", f"--rtol={pair.rtol}"]
    found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
    first = found["first_difference"]
    outcome = "reported" if first else "incomplete" if found["incomplete"] else "no difference"
    if pair.modules:
        kind, right = "faults", "placed"
        outcome = outcome if not first else "placed" if is_placed(pair, first) else "misplaced"
    else:
        # Rounding can flip an argmax, and another way to run can draw other random numbers.
        kind, right = (
            ("changed results", "reported") if pair.differs else ("correct", "no difference")
        )
    if outcome != right:
        said = first and [first["explanation"], *(first[side]["module"] for side in "ab")]
        about = f"{pair.folder.name} ({pair.title}) {list(pair.modules)}"
        print(f"{outcome}: {about}: {said or found['incomplete']}", flush=True)
    return kind, outcome


def meets_targets(counts: dict[str, Counter[str]]) -> bool:
    faults, correct = counts["faults"], counts["correct"]
    return (
        faults["no difference"] + counts["changed results"]["no difference"] == 0
        and faults["placed"] >= LEAST_SHARE_PLACED * faults.total()
        and correct["reported"] + correct["incomplete"] <= MOST_SHARE_DOUBTED * correct.total()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--correct", type=int, default=100)
    parser.add_argument("--models", nargs="+", choices=ARCHITECTURES, default=ARCHITECTURES)
    parser.add_argument("--without", nargs="+", choices=VARIATIONS, default=[])
    parser.add_argument("--keep", type=Path, help="a new folder in which to keep the recordings")
    asked = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    counts = {kind: Counter[str]() for kind in ("faults", "correct", "changed results")}
    with tempfile.TemporaryDirectory() as scratch:
        for pair in draw_pairs(asked, asked.keep or Path(scratch)):
            kind, outcome = judge(pair, Path(sys.executable).with_name("simple-trace"))
            counts[kind][outcome] += 1
    print(json.dumps(counts))
    sys.exit(not meets_targets(counts))


if __name__ == "__main__":
    main()
