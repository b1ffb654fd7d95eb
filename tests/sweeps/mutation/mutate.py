"""Measures `simple-trace diff` on faults planted one at a time, and on changes that alter nothing.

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
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch_simple_trace as st
from edits import FAULTS, HARMLESS, editing, places_for
from subjects import PROGRAMS, Subject, transformers
from torch import Tensor

RTOL = 1e-4
LEAST_SHARE_PLACED = 0.95

# These change the whole program. Each has the tasks that it fits, and whether it changes shapes.
SETTINGS: dict[str, tuple[Callable[[Subject], object], tuple[str, ...], bool]] = {
    "foreach": (lambda s: setattr(s, "foreach", True), ("training",), False),
    "checkpointing": (lambda s: s.model.gradient_checkpointing_enable(), ("training",), False),
    "attention written out": (
        lambda s: s.model.set_attn_implementation("eager"),
        ("training", "inference", "generate"),
        False,
    ),
    "no cache": (lambda s: setattr(s, "use_cache", False), ("generate",), True),
    "micro-batches": (lambda s: setattr(s, "parts", 2), ("training", "inference"), True),
}


class UnfitError(Exception):
    """The change does not apply to the program that was drawn for it."""


@dataclass
class Trial:
    kind: str
    program: tuple[str, str]
    seed: int
    folder: Path
    rtol: float = 0
    modules: tuple[str, ...] = ()  # the paths in which a finding is right

    def subject(self) -> Subject:
        return Subject.make(*self.program, self.seed)

    @contextlib.contextmanager
    def changed(self, subject: Subject, chance: random.Random) -> Iterator[None]:
        if edit := (FAULTS | HARMLESS).get(self.kind):
            places = places_for(edit, self.subject())
            if not places:
                raise UnfitError
            place = chance.choice(places)
            self.modules = (place.module,)
            with editing(edit, place, subject, chance):
                yield
        elif self.kind in SETTINGS:
            change, tasks, _ = SETTINGS[self.kind]
            if subject.task not in tasks or (subject.name == "ResNet" and " " in self.kind):
                raise UnfitError
            change(subject)
            yield
        else:
            names = list(subject.model.named_parameters(remove_duplicate=False))
            _, weight = chance.choice(names)
            self.modules = tuple(name.rpartition(".")[0] for name, w in names if w is weight)
            weight.data.view(-1)[:: chance.randint(1, 9)] += 0.2
            yield

    def record(self, name: str, subject: Subject) -> list[Tensor]:
        rows = self.kind in SETTINGS and SETTINGS[self.kind][2]
        with st.simple_trace(norms=True, hashes=True, rows=rows, output=self.folder / name):
            results = subject.run()
        return results

    def distance_of_results(self) -> float:
        """Records both runs, and returns how far apart their results really are."""
        subject = self.subject()
        try:
            with self.changed(subject, random.Random(self.seed)):
                b = self.record("b.trace", subject)
        except (RuntimeError, IndexError, ValueError) as error:
            raise UnfitError from error  # the change is no silent one
        a = self.record("a.trace", self.subject())
        if not a[0].is_floating_point():
            return float(not torch.equal(a[0], b[0]))
        left, right = (torch.cat([x.detach().flatten() for x in run]).double() for run in (a, b))
        return float(((left - right).norm() / left.norm()).nan_to_num(1))

    def diff(self) -> Any:
        program = Path(sys.executable).with_name("simple-trace")
        paths = [self.folder / "a.trace", self.folder / "b.trace"]
        command: list[str | Path] = [program, "diff", *paths, "--json", f"--rtol={self.rtol}"]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)

    def is_placed(self, difference: Any) -> bool:
        """A path begins with a class, and may go on into helpers that the model does not list."""
        listed = dict(self.subject().model.named_modules(remove_duplicate=False))
        for name in filter(None, (difference[side]["module"] for side in "ab")):
            # generate() calls T5's encoder as a model of its own.
            path = name.replace("T5Stack", "T5.encoder", 1).partition(".")[2]
            while path not in listed:
                path = path.rpartition(".")[0]
            if path in self.modules:
                return True
        return False


def judge_fault(trial: Trial) -> tuple[str, Any]:
    distance = trial.distance_of_results()
    if distance == 0:
        raise UnfitError
    trial.rtol = RTOL if distance > 10 * RTOL and trial.seed % 4 < 2 else 0
    found = trial.diff()
    if found["first_difference"] is None:
        return "incomplete" if found["incomplete"] else "no difference", found
    return "placed" if trial.is_placed(found["first_difference"]) else "misplaced", found


def judge_harmless(trial: Trial) -> tuple[str, Any]:
    distance = trial.distance_of_results()
    if distance > RTOL / 100:
        raise UnfitError  # as when dropout draws other numbers
    only_rounds = trial.kind in ("attention written out", "linear written out", "no cache")
    trial.rtol = RTOL if distance > 0 or only_rounds or trial.seed % 4 < 2 else 0
    found = trial.diff()
    if found["first_difference"] is not None:
        return "false alarm", found
    return "incomplete" if found["incomplete"] else "no difference", found


def run_trials(
    count: int, kinds: list[str], judge: Callable[[Trial], tuple[str, Any]], seed: int, keep: Path
) -> Counter[str]:
    """The kinds take turns, and each is tried on programs drawn at random until it fits one."""
    chance = random.Random(f"{judge.__name__} {seed}")
    outcomes: Counter[str] = Counter()
    chance.shuffle(kinds)
    for kind in itertools.islice(itertools.cycle(kinds), count):
        while True:
            trial_seed = chance.randrange(2**31)
            trial = Trial(kind, chance.choice(PROGRAMS), trial_seed, keep / str(trial_seed))
            trial.folder.mkdir(parents=True)
            with contextlib.suppress(UnfitError):
                outcome, found = judge(trial)
                break
        outcomes[outcome] += 1
        if outcome != ("placed" if judge is judge_fault else "no difference"):
            first = found["first_difference"]
            said = first and [first["explanation"], *(first[side]["module"] for side in "ab")]
            print(f"{outcome}: {trial}: {said or found['incomplete']}", flush=True)
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--harmless", type=int, default=50)
    parser.add_argument("--keep", type=Path, help="a new folder in which to keep the recordings")
    asked = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as scratch:
        keep = asked.keep or Path(scratch)
        faults = run_trials(
            asked.faults, [*FAULTS, "changed weight"], judge_fault, asked.seed, keep
        )
        harmless = run_trials(
            asked.harmless, [*HARMLESS, *SETTINGS], judge_harmless, asked.seed, keep
        )
    print(json.dumps({"faults": faults, "harmless changes": harmless}))
    is_wrong = faults["no difference"] or harmless["false alarm"]
    sys.exit(bool(is_wrong) or faults["placed"] < LEAST_SHARE_PLACED * asked.faults)


if __name__ == "__main__":
    main()
