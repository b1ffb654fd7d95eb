"""Records a pair of runs, and finds out from their real tensors whether they differ."""

import contextlib
import random
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import torch_simple_trace as st
from edits import FAULTS, HARMLESS, editing, encoder_of, places_for
from subjects import ENDINGS, EndingError, Subject
from torch import Tensor
from variations import VARIATIONS

RTOL, RTOL_OF_BFLOAT16 = 1e-4, 0.05
CHANGED_WEIGHT = "changed weight"


class UnfitError(Exception):
    """The change does not apply to the program that was drawn for it."""


@dataclass(frozen=True)
class Pair:
    """Two recordings, and the right verdict on them."""

    title: str
    folder: Path
    rtol: float | None  # as the user gives it
    differs: bool
    modules: tuple[str, ...]  # the paths in which a finding is right, if a fault was planted
    paths: frozenset[str]  # of all the model's modules
    roots: dict[str, str]  # the path of each class that the program calls directly


def distance(a: list[Tensor], b: list[Tensor]) -> float:
    left, right = (torch.cat([x.flatten() for x in run]).double() for run in (a, b))
    if left.shape != right.shape:
        return 1
    return float(((left - right).norm() / left.norm().maximum(right.norm())).nan_to_num(1))


@dataclass
class Trial:
    program: tuple[str, str]
    variation: str
    change: str | None  # a fault or a harmless edit, in run b
    seed: int
    folder: Path
    modules: tuple[str, ...] = ()

    @property
    def ending(self) -> str:
        """Tokens have no loss."""
        endings = list(ENDINGS)[2 * (self.program[1] == "generate") :]
        return random.Random(self.seed).choice(endings)

    def varied(self, side: str, change_weight: bool = False) -> Subject:
        subject, variation = Subject.make(*self.program, self.seed), VARIATIONS[self.variation]
        if change_weight:
            chance = random.Random(self.seed)
            names = list(subject.model.named_parameters(remove_duplicate=False))
            _, weight = chance.choice(names)
            self.modules = tuple(name.rpartition(".")[0] for name, w in names if w is weight)
            weight.data.view(-1)[:: chance.randint(1, 9)] += 0.2
        apply = variation.apply if side == "b" else variation.apply_to_a
        if subject.task not in variation.tasks or apply(subject, self.folder / "models") is False:
            raise UnfitError
        return subject

    @contextlib.contextmanager
    def subject(self, side: str) -> Iterator[Subject]:
        change = self.change if side == "b" else None
        subject = self.varied(side, change == CHANGED_WEIGHT)
        edit = (FAULTS | HARMLESS).get(change or "")
        if edit is None:
            yield subject
            return
        places = VARIATIONS[self.variation].keeps_modules and places_for(edit, self.varied(side))
        if not places:
            raise UnfitError
        chance = random.Random(self.seed)
        place = chance.choice(places)
        self.modules = (place.module,)
        try:
            with editing(edit, place, subject, chance):
                yield subject
        except (RuntimeError, IndexError, ValueError, TypeError) as error:
            raise UnfitError from error  # the change is no silent one

    def real_tensors(self, side: str) -> tuple[list[Tensor], Tensor]:
        """What the model computes when it is not traced, and what the program chooses by it."""
        with self.subject(side) as subject:
            subject.seen = []
            outputs = subject.run()
        if subject.task == "generate":
            return subject.seen, outputs[0]
        chosen = torch.cat([output.argmax(-1).flatten() for output in outputs])
        return subject.seen, chosen * (self.ending == "takes an argmax")

    def record(self, side: str) -> None:
        rows, path = VARIATIONS[self.variation].changes_shapes, self.folder / f"{side}.trace"
        with (
            self.subject(side) as subject,
            contextlib.suppress(EndingError),
            st.simple_trace(norms=True, hashes=True, rows=rows, output=path),
        ):
            subject.kept = ENDINGS[self.ending](subject.run())

    def pair(self) -> Pair:
        variation, is_fault = VARIATIONS[self.variation], self.change not in (None, *HARMLESS)
        (b, chosen_b), (a, chosen_a) = self.real_tensors("b"), self.real_tensors("a")
        apart = distance(a, b)
        rounds = variation.rounds or self.change == "linear written out" or self.seed % 4 < 2
        rtol = None if variation.in_bfloat16 or not rounds else RTOL
        tolerance = RTOL_OF_BFLOAT16 if variation.in_bfloat16 else rtol or 0
        # The diff only estimates distances, so near the tolerance either verdict is right.
        differs = apart > 2 * tolerance or not torch.equal(chosen_a, chosen_b)
        if apart <= 2 * tolerance if is_fault else apart > tolerance / 2 and not differs:
            raise UnfitError
        if is_fault and variation.rounds:
            healthy = Trial(self.program, self.variation, None, self.seed, self.folder)
            if distance(a, healthy.real_tensors("b")[0]) > tolerance / 2:
                raise UnfitError  # the fault would not be the only difference
        self.folder.mkdir(parents=True, exist_ok=True)
        self.record("a")
        self.record("b")
        shutil.rmtree(self.folder / "models", ignore_errors=True)
        model = Subject.make(*self.program, self.seed).model
        roots = {type(model.get_submodule(path)).__name__: path for path in encoder_of(model)}
        parts = *self.program, self.variation, self.change, self.ending, f"{apart:.1g} apart"
        return Pair(
            ", ".join(filter(None, parts)),
            self.folder,
            rtol,
            differs,
            self.modules if is_fault else (),
            frozenset(dict(model.named_modules(remove_duplicate=False))),
            roots if self.program[1] == "generate" else {},
        )
