"""The programs that get compared: real models in training, inference and generation."""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from architectures import ARCHITECTURES, BATCH, LENGTH, Architecture, Batch, library
from torch import Tensor


def print_a_loss(outputs: list[Tensor]) -> None:
    losses = [-output.float().log_softmax(-1)[..., 0].flatten() for output in outputs]
    torch.cat(losses).mean().item()


def take_an_argmax(outputs: list[Tensor]) -> None:
    for output in outputs:
        output.argmax(-1).tolist()


def save(outputs: list[Tensor]) -> None:
    torch.save(outputs, io.BytesIO())


class EndingError(Exception):
    pass


def fail(outputs: list[Tensor]) -> None:
    try:
        outputs[-1].flatten().dot(outputs[-1].new_ones(1))
    except RuntimeError:
        raise EndingError from None


# What a program does with its outputs. Only the last one keeps them.
ENDINGS: dict[str, Callable[[list[Tensor]], object]] = {
    "prints a loss": print_a_loss,
    "takes an argmax": take_an_argmax,
    "saves": save,
    "raises": fail,
    "keeps": lambda outputs: outputs,
}
PROGRAMS = [
    (name, task)
    for name, architecture in ARCHITECTURES.items()
    for task in ["training", "inference"] + ["generate"] * architecture.generates
]


@dataclass
class Subject:
    """One program with its model and data. A variation may edit any field before it runs."""

    architecture: Architecture
    task: str
    model: Any
    batch: Batch
    seed: int
    parts: int = 1
    foreach: bool = False
    use_cache: bool = True
    autocast: bool = False
    compiled: Any = None
    prepare: Callable[[], object] = lambda: None  # it is traced too
    seen: list[Tensor] | None = None  # if it is a list, the model's outputs are added to it
    kept: object = None

    @classmethod
    def make(cls, name: str, task: str, seed: int) -> "Subject":
        torch.manual_seed(seed)
        architecture = ARCHITECTURES[name]
        model, batch = architecture.make(), architecture.inputs()
        if "attention_mask" in batch and task != "training":
            padding = slice(seed % 3) if task == "generate" else slice(LENGTH - seed % 3, None)
            batch["attention_mask"][0, padding] = 0
        if task == "generate":
            batch.pop("decoder_input_ids", None)
        # Half of the training runs have no dropout, so that the variations apply to them.
        return cls(
            architecture, task, model.train(task == "training" and seed % 2 == 0), batch, seed
        )

    def run(self) -> list[Tensor]:
        self.prepare()
        torch.manual_seed(self.seed)
        with torch.set_grad_enabled(self.task == "training"):
            if self.task == "generate":
                return [self.generate()]
            if self.task == "inference":
                return [self.forward(part) for part in self.split_batch()]
            return self.train()

    def forward(self, batch: Batch) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=self.autocast):
            result = (self.compiled or self.model)(**batch)
        output: Tensor = result if isinstance(result, Tensor) else result[0]
        if "attention_mask" in batch and "decoder_input_ids" not in batch:
            output = output[batch["attention_mask"].bool()]
        if self.seen is not None:
            self.seen.append(output.detach())
        return output

    def generate(self) -> Tensor:
        result = self.model.generate(
            **self.batch,
            max_new_tokens=4,
            num_beams=1 + (self.seed % 5 == 0),
            use_cache=self.use_cache,
            output_logits=self.seen is not None,
            return_dict_in_generate=self.seen is not None,
        )
        if self.seen is not None:
            self.seen.extend(result.logits)
            result = result.sequences
        tokens: Tensor = result
        return tokens

    def train(self) -> list[Tensor]:
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        optimizer = torch.optim.SGD(weights, lr=1e-3, momentum=0.9, foreach=self.foreach)
        for _ in range(2):
            outputs = []
            for part in self.split_batch():
                output = self.forward(part)
                ((output.float() - 1).square().mean() / self.parts).backward()
                outputs.append(output.detach())
            optimizer.step()
            optimizer.zero_grad()
        return outputs

    def split_batch(self) -> Iterator[Batch]:
        size = BATCH // self.parts
        for start in range(0, BATCH, size):
            part = {key: value[start : start + size] for key, value in self.batch.items()}
            if size == 1 and "attention_mask" in part:  # one sample needs no padding
                length = int(part["attention_mask"].sum())
                part |= {key: part[key][:, :length] for key in ("input_ids", "attention_mask")}
            yield part

    def cast(self, dtype: torch.dtype) -> None:
        self.model.to(dtype)
        self.batch = {k: x.to(dtype) if x.is_floating_point() else x for k, x in self.batch.items()}

    def load_anew(self, folder: Path, dtype: torch.dtype) -> None:
        """Makes the program begin by loading its model, in the way of the model's library."""
        is_training, model = self.model.training, self.model
        if self.architecture.library != "timm":
            model.save_pretrained(folder)
        self.cast(dtype)

        def load() -> None:
            if self.architecture.library == "timm":
                torch.manual_seed(dtype.itemsize)
                self.model = self.architecture.make().to(dtype)
                self.model.load_state_dict(model.state_dict())
            else:
                name = "dtype" if self.architecture.library == "transformers" else "torch_dtype"
                self.model = type(model).from_pretrained(folder, **{name: dtype})
            self.model.train(is_training)

        self.prepare = load

    def write_attention_out(self) -> bool:
        """Returns whether the model has a fused attention to replace."""
        if self.architecture.library == "transformers":
            is_fused: bool = self.model.config._attn_implementation == "sdpa"
            self.model.set_attn_implementation("eager")
            return is_fused
        fused = [m for m in self.model.modules() if hasattr(m, "fused_attn") or hasattr(m, "to_q")]
        for module in fused:
            if self.architecture.library == "timm":
                module.fused_attn = False
            else:
                module.set_processor(
                    library("diffusers.models.attention_processor").AttnProcessor()
                )
        return bool(fused)
