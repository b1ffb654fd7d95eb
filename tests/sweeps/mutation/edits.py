"""Edits one call that a module makes, as a slip in its source code would."""

import contextlib
import random
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from subjects import Subject
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "")

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def with_args(self, changed: dict[int, Any]) -> "Call":
        return replace(self, args=tuple(changed.get(i, arg) for i, arg in enumerate(self.args)))

    def with_kwargs(self, **changed: Any) -> "Call":
        return replace(self, kwargs=self.kwargs | changed)

    def reals(self) -> dict[int, Tensor]:
        return {i: arg for i, arg in enumerate(self.args) if is_real(arg)}


def is_real(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.numel() > 1


@dataclass(frozen=True)
class Edit:
    fits: Callable[[Call, Any], bool]  # is given the unedited call's result
    run: Callable[[Call], Any]


@dataclass(frozen=True)
class Place:
    module: str
    function: str
    nth: int  # among the calls of that function in one call of the module


class Interceptor(TorchFunctionMode):
    """Hands `visit` each call that a watched module makes itself, rather than through a child."""

    def __init__(self, visit: Callable[[Place, Call], Any]) -> None:
        super().__init__()
        self.visit = visit
        self.running: list[tuple[str, Counter[str]]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(func, args, kwargs or {})
        module, counts = self.running[-1]
        counts[call.name] += 1
        return self.visit(Place(module, call.name, counts[call.name]), call)

    @contextlib.contextmanager
    def watching(self, model: nn.Module, outermost: str) -> Iterator[None]:
        active = contextlib.ExitStack()

        def enter(path: str) -> None:
            if self.running or path == outermost:
                if not self.running:
                    active.enter_context(self)
                self.running.append((path, Counter()))

        def leave(*_: object) -> None:
            if self.running and self.running.pop() and not self.running:
                active.close()

        with contextlib.ExitStack() as hooks:
            for path, module in model.named_modules():
                before = module.register_forward_pre_hook(lambda *_, path=path: enter(path))
                hooks.enter_context(before)
                hooks.enter_context(module.register_forward_hook(leave, always_call=True))
            yield


def encoder_of(model: nn.Module) -> list[str]:
    """Its path, if there is one. generate() calls it without the model around it."""
    return [path for path, _ in model.named_modules() if path in ("encoder", "model.encoder")]


def places_for(edit: Edit, subject: Subject) -> list[Place]:
    """Runs the subject, which must not be used afterwards."""
    places: dict[Place, None] = {}

    def visit(place: Place, call: Call) -> Any:
        result = call.run()
        if edit.fits(call, result):
            places[place] = None
        return result

    with contextlib.ExitStack() as watches:
        for outermost in ["", *encoder_of(subject.model)] if subject.task == "generate" else [""]:
            watches.enter_context(Interceptor(visit).watching(subject.model, outermost))
        subject.run()
    return list(places)


def editing(
    edit: Edit, place: Place, subject: Subject, chance: random.Random
) -> contextlib.AbstractContextManager[None]:
    """In training and generation, the edit may take effect only from the second pass on."""
    spared = [0 if subject.task == "inference" else chance.randrange(2)]

    def visit(here: Place, call: Call) -> Any:
        if here != place:
            return call.run()
        spared[0] -= 1
        return call.run() if spared[0] >= 0 else edit.run(call)

    return Interceptor(visit).watching(subject.model, place.module)


def makes_reals(call: Call, result: Any) -> bool:
    return is_real(result) and bool(call.reals()) and all(result is not arg for arg in call.args)


def squares_in(call: Call) -> list[int]:
    return [i for i, x in call.reals().items() if x.dim() > 1 and x.shape[-1] == x.shape[-2] > 1]


def transposed(call: Call) -> Any:
    position = squares_in(call)[-1]
    return call.with_args({position: call.args[position].mT}).run()


def twins_in(call: Call) -> list[tuple[int, int]]:
    reals = call.reals()
    return [(i, j) for i in reals for j in reals if i < j and reals[i].shape == reals[j].shape]


def swapped(call: Call) -> Any:
    i, j = twins_in(call)[-1]
    return call.with_args({i: call.args[j], j: call.args[i]}).run()


def is_attention(call: Call, result: Any) -> bool:
    return call.name == "scaled_dot_product_attention"


def wrongly_masked(call: Call) -> Any:
    mask = call.kwargs.get("attn_mask")
    if mask is None:
        return call.with_kwargs(is_causal=not call.kwargs.get("is_causal")).run()
    return call.with_kwargs(attn_mask=mask.roll(1, -1)).run()


FAULTS = {
    "scale": Edit(makes_reals, lambda call: call.run() * 1.25),
    "transposed argument": Edit(lambda c, r: makes_reals(c, r) and bool(squares_in(c)), transposed),
    "swapped arguments": Edit(
        lambda c, r: makes_reals(c, r) and bool(twins_in(c)) and c.name not in ("add", "mul"),
        swapped,
    ),
    "skipped op": Edit(
        lambda c, r: makes_reals(c, r) and is_real(c.args[0]) and c.args[0].shape == r.shape,
        lambda call: call.args[0],
    ),
    "wrong mask": Edit(is_attention, wrongly_masked),
    "wrong position": Edit(lambda c, r: c.name == "arange", lambda call: call.run().roll(1) // 2),
    "wrong dtype": Edit(makes_reals, lambda call: call.run().bfloat16().float()),
}


def logged(call: Call) -> Any:
    result = call.run()
    with torch.no_grad():
        str(result), result.abs().max().item()
    return result


def written_out(call: Call) -> Any:
    x, weight, bias = call.args
    product = torch.einsum("...i,oi->...o", x, weight)
    return product if bias is None else product + bias


HARMLESS = {
    "copy": Edit(makes_reals, lambda call: call.run().clone()),
    "cast and back": Edit(makes_reals, lambda call: call.run().double().float()),
    "scale and back": Edit(makes_reals, lambda call: call.run() * 2 / 2),
    "logging": Edit(makes_reals, logged),
    "linear written out": Edit(lambda c, r: c.name == "linear" and len(c.args) == 3, written_out),
}
