"""Runs one op again, with the arguments that it had in a traced program. It needs only torch.

Usage: python replay.py [DEVICE], where DEVICE stands in for the accelerator that the op ran on.
The exit status is 1 if the fault recurs, 0 if it does not, and 2 if the op cannot be replayed.
"""

import contextlib
import io
import json
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

try:
    import torch
except ImportError as missing:  # Python's own status of 1 would say that the fault recurs
    print(f"There is no replay without torch: {missing}")
    sys.exit(2)

FACTS = json.loads("{}")
FOLDER = Path(__file__).parent
MOST_DIMENSIONS = 64  # that torch can reduce
RECURS, DOES_NOT_RECUR, CANNOT_TELL = 1, 0, 2


def say(*lines: str) -> None:
    """An error's text may hold codes that would steer the terminal."""
    for line in lines:
        print("".join(one if one.isprintable() else ascii(one)[1:-1] for one in line))


def end(status: int, verdict: str) -> NoReturn:
    say(verdict)
    sys.exit(status)


def tensors_in(value: object, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from tensors_in(item, key)
    elif isinstance(value, (list, tuple)):
        for position, item in enumerate(value):
            yield from tensors_in(item, f"{name}[{position}]")


def with_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, dict):
        return {key: with_tensors(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [with_tensors(item, change) for item in value]
    return change(value) if isinstance(value, torch.Tensor) else value


def numbers_of(tensor: torch.Tensor) -> torch.Tensor:
    """Its values on the CPU, in a dtype that every op takes."""
    if tensor.is_meta:
        return torch.zeros(0)
    with torch.inference_mode():
        dense = tensor.cpu() if tensor.layout == torch.strided else tensor.cpu().to_dense()
        dense = dense.squeeze() if dense.dim() > MOST_DIMENSIONS else dense
        return dense.float() if dense.is_floating_point() and dense.itemsize < 4 else dense


def kinds_in(value: object) -> set[str]:
    tests = {"nan": torch.isnan, "inf": torch.isinf}
    numbers = [numbers_of(tensor) for _, tensor in tensors_in(value)]
    return {kind for kind, test in tests.items() if any(test(one).any() for one in numbers)}


def describe(name: str, tensor: torch.Tensor) -> None:
    text = f"  {name}: {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
    numbers = numbers_of(tensor)
    bad = ~numbers.isfinite()
    if bad.any():
        text += f", {int(numbers.isnan().sum())} NaN and {int(numbers.isinf().sum())} Inf"
        box = []
        for dimension, size in enumerate(bad.shape):
            places = bad.movedim(dimension, 0).reshape(size, -1).any(1).nonzero()
            first, past = int(places[0]), int(places[-1]) + 1
            box.append(
                ":" if past - first == size else f"{first}:{past}".removesuffix(f":{first + 1}")
            )
        text += f" in [{', '.join(box)}]" if box else ""
    say(text)


def spreads_to(tensor: torch.Tensor, result: torch.Tensor) -> bool:
    sizes = zip(reversed(tensor.shape), reversed(result.shape), strict=False)
    return tensor.dim() <= result.dim() and all(own in (1, other) for own, other in sizes)


def show_first_bad_value(result: torch.Tensor, inputs: dict[str, Any], is_pointwise: bool) -> None:
    numbers = numbers_of(result)
    bad = numbers.isnan() if numbers.isnan().any() else numbers.isinf()
    if not bad.any():
        return
    place = tuple(int(i) for i in torch.unravel_index(bad.flatten().byte().argmax(), bad.shape))
    text = f"  at {list(place)} it is {numbers[place].item()}"
    sources = [
        f"{name} is {numbers_of(tensor).expand(result.shape)[place].item()}"
        for name, tensor in tensors_in(inputs)
        if is_pointwise and name != "out" and spreads_to(tensor, result)
    ]
    say(text + (", where " + ", ".join(sources) if sources else ""))


def usable(device: torch.device | str) -> torch.device:
    kind, _, index = str(device).partition(":")
    if kind in ("cpu", "meta"):
        return torch.device(kind)
    if len(sys.argv) > 1:
        return torch.device(sys.argv[1])
    backend = getattr(torch, kind, None)
    if backend is None or not backend.is_available():
        end(CANNOT_TELL, f"The op ran on {device}, which is not here. Try: python replay.py cpu")
    return torch.device(kind, int(index or 0) % backend.device_count())


def moved(
    tensor: torch.Tensor, device: torch.device, storages: dict[int, torch.Tensor]
) -> torch.Tensor:
    """Moves its whole storage, so that strides and overlaps survive."""
    if tensor.device == device or tensor.layout != torch.strided or tensor.numel() == 0:
        return tensor.to(device)
    storage = tensor.untyped_storage()
    if storage.data_ptr() not in storages:
        storages[storage.data_ptr()] = torch.empty(0, dtype=torch.uint8).set_(storage).to(device)
    whole = storages[storage.data_ptr()][: len(storage) // tensor.itemsize * tensor.itemsize]
    view = whole.view(tensor.dtype).as_strided(
        tensor.shape, tensor.stride(), tensor.storage_offset()
    )
    view = view.conj() if tensor.is_conj() else view
    return (torch._neg_view(view) if tensor.is_neg() else view).detach()


class Computed(torch.autograd.Function):
    """Gives a tensor a history, without copying it."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, cause: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(tensor)
        return tensor


def with_history(tensor: torch.Tensor, history: str) -> torch.Tensor:
    """Autograd refuses some ops because of where their arguments came from."""
    if history == "inference":
        with torch.inference_mode():
            return tensor.clone()
    if history in ("leaf", "view of leaf"):
        tensor.requires_grad_()
    elif history:
        tensor = Computed.apply(tensor, torch.zeros(0, requires_grad=True))
    if history == "one of views":
        return tensor.unsqueeze(0).unbind()[0]
    with torch.set_grad_enabled(history != "view under no_grad"):
        return tensor[...] if history.startswith("view") else tensor


def find_op() -> Any:
    namespace, _, name = FACTS["op"].partition("::")
    name, _, overload = name.partition(".")
    try:
        return getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
    except (AttributeError, RuntimeError):
        end(
            CANNOT_TELL,
            f"There is no replay, because this torch has no op {FACTS['op']!a}. "
            "If it is a custom op, import its library at the top of this script.",
        )


def restore_random_state(arguments: dict[str, Any], context: dict[str, Any]) -> None:
    if "random_state" not in context:
        return
    device = usable(context["random_device"])
    if not str(context["random_device"]).startswith(device.type):
        return say("The random numbers will differ, because the device is another kind.")
    if "generator" in arguments:
        arguments["generator"] = torch.Generator(device).set_state(context["random_state"])
    elif device.type == "cpu":
        torch.set_rng_state(context["random_state"])
    else:
        getattr(torch, device.type).set_rng_state(context["random_state"], device)


def restore_settings(context: dict[str, Any]) -> None:
    torch.set_default_dtype(context["default_dtype"])
    torch.use_deterministic_algorithms(context["deterministic"])
    for setter, *values in context["settings"]:
        try:
            getattr(torch._C, setter)(*values)
        except (AttributeError, RuntimeError, TypeError):
            say(f"This torch refuses {setter}{tuple(values)}, so the results may differ.")


def run(op: Any, arguments: dict[str, Any], context: dict[str, Any]) -> dict[str, Any]:
    """Returns what the op returned, and the arguments that it wrote to."""
    declared = op._schema.arguments
    takes_numbers = torch._C._should_allow_numbers_as_tensors(op.__name__.partition(".")[0])
    for argument in declared:
        value = arguments[argument.name]
        if "Device" in str(argument.type) and value is not None:
            arguments[argument.name] = usable(value)
        elif "Tensor" in str(argument.type) and isinstance(value, (int, float, complex)):
            arguments[argument.name] = value if takes_numbers else torch.tensor(value)
    restore_random_state(arguments, context)
    restore_settings(context)
    with contextlib.ExitStack() as modes:
        modes.enter_context(torch.inference_mode(context["inference"]))
        modes.enter_context(torch.set_grad_enabled(context["grad"]))
        if "autocast_device" in context:
            kind = usable(context["autocast_device"]).type
            modes.enter_context(torch.autocast(kind, context["autocast_dtype"]))
        result = op(
            *(arguments[one.name] for one in declared if not one.kwarg_only),
            **{one.name: arguments[one.name] for one in declared if one.kwarg_only},
        )
    returned = {id(tensor) for _, tensor in tensors_in(result)}
    written = [
        one.name
        for one in declared
        if (one.alias_info and one.alias_info.is_write) or one.name.startswith("running_")
    ]
    return {"result": result} | {
        name: arguments[name] for name in written if id(arguments[name]) not in returned
    }


def gist(message: str) -> str:
    """Addresses, sizes of memory and the names of autograd's nodes differ from run to run."""
    return re.sub(r"0x\w+|\d+|\w+Backward\d*", "#", message.strip().partition("\n")[0])[:150]


def judge_error(error: Exception) -> NoReturn:
    say(f"It raised {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}")
    expected = [gist(message) for message in FACTS["errors"]]
    if any(message in gist(str(error)) for message in expected):
        end(RECURS, "The fault recurs.")
    end(CANNOT_TELL, "The traced program did not get this error.")


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    say(*FACTS["report"], *(f"Note: {remark}." for remark in FACTS["remarks"]), "")
    inputs, context = (
        torch.load(FOLDER / name, weights_only=True) for name in ("inputs.pt", "context.pt")
    )
    say("The tensors in inputs.pt:")
    for name, tensor in tensors_in(inputs):
        describe(name, tensor)
    if FACTS["why_no_replay"]:
        end(CANNOT_TELL, f"There is no replay, because {FACTS['why_no_replay']}.")
    op, notes, storages = find_op(), iter(context["tensors"]), dict[int, torch.Tensor]()

    def restore(tensor: torch.Tensor) -> torch.Tensor:
        device, history = next(notes)
        return with_history(moved(tensor, usable(device), storages), history)

    # The op may write to its arguments, so it gets a second copy.
    arguments = with_tensors(torch.load(FOLDER / "inputs.pt", weights_only=True), restore)
    try:
        results = run(op, arguments, context)
        made = kinds_in(results)  # a device may raise only now
    except Exception as error:
        judge_error(error)
    say(f"The results of {op}:")
    for name, tensor in tensors_in(results):
        describe(name, tensor)
        show_first_bad_value(tensor, inputs, torch.Tag.pointwise in op.tags)
    if FACTS["non_finite"] in made:
        end(RECURS, "The fault recurs.")
    if not FACTS["non_finite"] and not FACTS["errors"] and made - kinds_in(inputs):
        end(RECURS, "The op makes a NaN or Inf that its inputs do not have.")
    end(DOES_NOT_RECUR, "The op ran without the fault.")


if __name__ == "__main__":
    try:
        main()
    except Exception as error:
        end(CANNOT_TELL, f"The replay itself failed: {error!r}")
