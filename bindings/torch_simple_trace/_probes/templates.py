"""Splits a probe's values into what changes from call to call and what a graph holds constant."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

# A template names the kind of value. Depending on the kind, its second part is an index into the
# tensors or sizes, the templates of the items, or the constant itself.
Template = tuple[str, Any]


def take_apart(value: object, tensors: list[torch.Tensor], sizes: list[int]) -> Template:
    """Moves a value's tensors and numbers into the lists, and returns a template for the rest.

    Dynamo traces this function. Numbers are passed at run time because, as constants, each new one
    would cause a recompilation.
    """
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return "tensor", len(tensors) - 1
    if value is None or isinstance(value, (bool, str, torch.dtype, torch.device)):
        return "constant", value
    if isinstance(value, int):
        sizes.append(value)
        return "int", len(sizes) - 1
    if isinstance(value, float):
        tensors.append(torch.ones((), dtype=torch.float64, device="cpu") * value)
        return "float", len(tensors) - 1
    if isinstance(value, dict):
        return "dict", tuple([take_apart(pair, tensors, sizes) for pair in value.items()])
    if isinstance(value, (tuple, list)):
        kind = "size" if isinstance(value, torch.Size) else "tuple"
        items = tuple([take_apart(item, tensors, sizes) for item in value])
        return "list" if isinstance(value, list) else kind, items
    return "constant", str(value)


def put_together(template: Template, tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> Any:
    kind, content = template
    if kind == "constant":
        return content
    if kind == "int":
        return sizes[content]
    if kind in ("tensor", "float"):
        return tensors[content].item() if kind == "float" else tensors[content]
    make: Any = {"dict": dict, "list": list, "tuple": tuple, "size": torch.Size}[kind]
    return make([put_together(item, tensors, sizes) for item in content])


def with_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) is dict:
        return {key: with_tensors(item, change) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(with_tensors(item, change) for item in value)
    return value
