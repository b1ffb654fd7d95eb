"""Other ways to run a whole program, which should change its results by no more than rounding."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from architectures import BATCH
from subjects import Subject

ALL_TASKS = ("training", "inference", "generate")


@dataclass(frozen=True)
class Variation:
    # It is given the subject of run b and a scratch folder, and returns False if it does not fit.
    apply: Callable[[Subject, Path], object]
    tasks: tuple[str, ...] = ALL_TASKS
    apply_to_a: Callable[[Subject, Path], object] = lambda subject, folder: None
    rounds: bool = True
    in_bfloat16: bool = False
    changes_shapes: bool = False
    keeps_modules: bool = True  # otherwise only a weight can be changed on top of it


def setting(name: str, value: object) -> Callable[[Subject, Path], None]:
    return lambda subject, folder: setattr(subject, name, value)


def checkpointing(subject: Subject, folder: Path) -> bool:
    fits = subject.architecture.library == "transformers" and subject.model.training
    if fits:
        subject.model.gradient_checkpointing_enable()
    return bool(fits)


def compiled(subject: Subject, folder: Path) -> None:
    torch.compiler.reset()
    subject.compiled = torch.compile(subject.model)


def cast_while_traced(subject: Subject, folder: Path) -> None:
    subject.prepare = lambda: subject.cast(torch.bfloat16)


VARIATIONS = {
    "the same": Variation(lambda subject, folder: None, rounds=False),
    "foreach": Variation(setting("foreach", True), ("training",), rounds=False),
    "checkpointing": Variation(checkpointing, ("training",), rounds=False),
    "eager attention": Variation(lambda subject, folder: subject.write_attention_out()),
    "no cache": Variation(setting("use_cache", False), ("generate",), changes_shapes=True),
    "micro-batches": Variation(setting("parts", 2), ("training",), changes_shapes=True),
    "single samples": Variation(setting("parts", BATCH), ("inference",), changes_shapes=True),
    "cast to bfloat16": Variation(cast_while_traced, ALL_TASKS[1:], in_bfloat16=True),
    "autocast": Variation(setting("autocast", True), ALL_TASKS[:2], in_bfloat16=True),
    "loaded in bfloat16": Variation(
        lambda subject, folder: subject.load_anew(folder / "b", torch.bfloat16),
        ALL_TASKS[1:],
        lambda subject, folder: subject.load_anew(folder / "a", torch.float32),
        in_bfloat16=True,
        keeps_modules=False,
    ),
    "compiled": Variation(compiled, ("inference",), keeps_modules=False),
}
