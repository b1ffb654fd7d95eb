"""Runs each op signature of a recording on a device, and compares the results with the CPU's.

`simple-trace ops --tests` wrote this file. Run it with `OPS_DEVICE=cuda pytest THIS_FILE`. If torch
does not load your backend by itself, import that in a conftest.py.
"""

import contextlib
import functools
import json
import math
import os
import re
from typing import Any

import pytest
import torch

Case = dict[str, Any]

DEVICE = os.environ.get("OPS_DEVICE", "").strip().lower() or "cpu"
# A value may be off by this fraction of its own size plus the typical size in its tensor.
TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}
# torch calls these only for one kind of device, or asks them which kind it has.
PRIVATE_OPS = re.compile(
    r"^aten::.*(_for_cpu|_for_mps|mkldnn|nnpack|thnn_|slow_conv|cudnn|miopen"
    r"|_fused_sdp_choice|shallow_copy_type|is_pinned|pin_memory|record_stream)"
)
# These must fit the op's other arguments, and the CPU's kernels read out of bounds if they do not.
STRUCTURAL_ARGUMENTS = re.compile(
    r"(crow|ccol|compressed)_indices|offset2bag|batch_sizes|lengths|nested_\w+"
)
# Among equal values, these may choose any.
ORDERING_OPS = {"argsort", "kthvalue", "median", "mode", "nanmedian", "sort", "topk"}
# Drawing numbers is slow, so larger tensors repeat these. A prime fits no tensor's rows.
MOST_DRAWN = 1_000_003


class CannotRun(Exception):
    """The case cannot be rebuilt from what was recorded."""


def draw(dtype: torch.dtype, count: int, seen: list[float] | None, specials: list[int]) -> Any:
    """Random numbers within the range that was `seen`: minimum, maximum, mean and deviation."""
    if dtype.is_complex:
        real, imaginary = (draw(torch.float64, count, seen, specials) for _ in range(2))
        return torch.complex(real, imaginary).to(dtype)
    if dtype.is_floating_point:
        numbers = torch.randn(count, dtype=torch.float64)
        if seen is None:
            return numbers.to(dtype)
        low, high, mean, deviation = seen
        if low == high == 0:  # a wrong kernel often gets zeros right
            return numbers.abs().to(dtype)
        return (numbers * (deviation or (high - low) / 2) + mean).clamp(low, high).to(dtype)

    # With no range, 0 is the only index that is always valid.
    low, high = (int(end) for end in (seen or [0, dtype == torch.bool])[:2])
    low, high = max(low, -(2**62)), min(high, 2**62 - 1)
    if low < 0 <= high and low in specials:  # as with ignore_index=-100
        return torch.randint(high + 1, (count,)).where(torch.rand(count) > 0.1, low).to(dtype)
    if count <= high - low + 1 <= MOST_DRAWN:  # devices write to a repeated index in any order
        return (torch.randperm(high - low + 1)[:count] + low).to(dtype)
    return torch.randint(min(low, high), high + 1, (count,)).to(dtype)


class Arguments:
    """Builds a case's arguments on one device. Every device gets the same values."""

    def __init__(self, case: Case, schema: Any, device: str) -> None:
        self.device = device
        self.specials = [value for value in case["arguments"] if type(value) is int]
        self.keeps_offsets = any(one.name == "storage_offset" for one in schema.arguments)
        self.positional: list[Any] = []
        self.named: dict[str, Any] = {}
        self.written: list[Any] = []
        self.by_name: dict[str, Any] = {}
        if len(case["arguments"]) != len(schema.arguments):
            raise CannotRun("the op has other arguments in this torch, or some were not recorded")
        torch.default_generator.manual_seed(case["number"])
        for declared, recorded in zip(schema.arguments, case["arguments"], strict=True):
            value = self.build(recorded)
            if isinstance(value, torch.Tensor) and STRUCTURAL_ARGUMENTS.fullmatch(declared.name):
                raise CannotRun(f"random numbers would not do for {declared.name}")
            if isinstance(value, torch.Tensor) and declared.name == "offsets":
                value = value.cpu().sort().values.to(value.device)
            if isinstance(value, bool | int | float | complex) and "Tensor" in str(declared.type):
                name = schema.name.partition("::")[2]
                is_allowed = torch._C._should_allow_numbers_as_tensors(name)
                value = value if is_allowed else torch.tensor(value)
            if declared.alias_info is not None and declared.alias_info.is_write:
                self.written.append(value)
            self.by_name[declared.name] = value
            if declared.kwarg_only:
                self.named[declared.name] = value
            else:
                self.positional.append(value)

    def build(self, recorded: Any) -> Any:
        if isinstance(recorded, list):
            return [self.build(item) for item in recorded]
        if not isinstance(recorded, dict):
            return recorded
        device = "cpu" if recorded.get("on_host") else self.device
        if "dtype" in recorded:
            return self.tensor(recorded, device)
        if "device" in recorded:
            return torch.device(device)
        return float(recorded["float"]) if "float" in recorded else self.word(recorded["word"])

    def word(self, word: str) -> Any:
        if isinstance(
            found := vars(torch).get(word), torch.dtype | torch.layout | torch.memory_format
        ):
            return found
        if word == "Generator":
            return None
        with contextlib.suppress(ValueError):
            return complex(word)
        raise CannotRun(f"an argument was recorded only as {word!r}")

    def tensor(self, recorded: Case, device: str) -> Any:
        dtype, shape, form = self.word(recorded["dtype"]), recorded["shape"], recorded.get("form")
        if (
            form not in (None, "sparse_coo", "sparse_csr", "sparse_csc")
            or min(shape, default=0) < 0
        ):
            raise CannotRun(f"a tensor is {form or 'of unknown size'}")
        strides = recorded.get("strides") or torch.empty(shape, device="meta").stride()
        offset = recorded.get("offset", 0) if self.keeps_offsets else 0
        reach = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        count = offset + (reach + 1 if math.prod(shape) else 0)
        flat = draw(dtype, min(count, MOST_DRAWN), recorded.get("range"), self.specials)
        if "masked" in recorded and dtype.is_floating_point:
            flat = flat.masked_fill(torch.rand(len(flat)) < recorded["masked"], -math.inf)
        if count > MOST_DRAWN:
            flat = flat.repeat(math.ceil(count / MOST_DRAWN))[:count]
        if form is None:
            return flat.to(device).as_strided(shape, strides, offset).data  # no view, for autograd
        dense = flat.as_strided(shape, strides, offset) * (torch.rand(shape) < 0.5)
        return dense.to_sparse(layout=self.word(form)).to(device)


def flattened(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in flattened(item)]
    return [value]


def without_order_of_ties(results: list[Any], given: dict[str, Any]) -> list[Any]:
    """Replaces the indexes that an ordering op returns, which come last, by the values there."""
    source, dim = given["self"].cpu(), given["dim"]
    *values, indexes = results
    indexes = indexes if indexes.dim() == source.dim() else indexes.unsqueeze(dim)
    values.append(source.gather(dim, indexes))
    return values if given.get("sorted", True) else [one.sort(dim).values for one in values]


def op_of(case: Case) -> Any:
    namespace, _, full_name = case["op"].partition("::")
    name, _, overload = full_name.partition(".")
    try:
        return getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
    except AttributeError:
        raise CannotRun("the op is not registered") from None


def run(case: Case, device: str) -> tuple[list[Any], float]:
    """What the op returns and then what it writes to, on the CPU, and the tolerance for those."""
    op = op_of(case)
    name = op.__name__.partition(".")[0]
    arguments = Arguments(case, op._schema, device)
    with torch.no_grad():
        returned = flattened(op(*arguments.positional, **arguments.named))
    written = [one for one in flattened(arguments.written) if not any(one is r for r in returned)]
    values = returned + written
    for one in values:
        if isinstance(one, torch.Tensor) and one.is_sparse and device == "cpu":
            # Torch builds it from any indexes, and crashes when it is used.
            torch.sparse_coo_tensor(one._indices(), one._values(), one.shape, check_invariants=True)
    used = flattened([arguments.positional, values])
    dtypes = [one.dtype for one in used if isinstance(one, torch.Tensor)]
    dtypes = [dtype.to_real() for dtype in dtypes if dtype.is_floating_point or dtype.is_complex]
    tolerance = max((TOLERANCES.get(dtype, 0.3) for dtype in dtypes), default=0)
    if case["compares"] == "shapes":
        return [(one.dtype, one.shape) for one in values], 0
    values = [one.cpu() if isinstance(one, torch.Tensor) else one for one in values]
    if name in ORDERING_OPS and "dim" in arguments.by_name and not arguments.by_name.get("stable"):
        values = without_order_of_ties(values, arguments.by_name)
    return values, tolerance


def assert_same_values(actual: Any, expected: Any, tolerance: float) -> None:
    actual, expected = actual.to_dense(), expected.to_dense()
    if expected.itemsize == 1 and expected.is_floating_point():
        actual, expected = actual.float(), expected.float()
    elif expected.is_complex() and expected.itemsize < 8:
        actual, expected = actual.cfloat(), expected.cfloat()
    if torch.equal(actual, expected):
        return
    if not expected.is_floating_point() and not expected.is_complex():
        tolerance = 0
    sizes = expected.flatten()[:MOST_DRAWN].abs().double() if tolerance else torch.ones(0)
    sizes = sizes[sizes.isfinite() & (sizes > 0)]
    typical = sizes.median().item() if len(sizes) else 0
    torch.testing.assert_close(
        actual, expected, rtol=tolerance, atol=tolerance * typical, equal_nan=True
    )


def assert_same_statistics(actual: Any, expected: Any, op: str) -> None:
    """Devices draw different random numbers, so only the moments of large tensors are compared."""
    # In these ops, whole rows or channels depend on the same draws.
    shares_draws = re.search(r"attention|feature|lstm|gru|rnn", op) and expected.dim() > 0
    draws = len(expected) if shares_draws else expected.numel()
    if draws < 1000 or expected.is_complex() or not expected.isfinite().all():
        return
    for power in 1, 2:
        one, reference = actual.double() ** power, expected.double() ** power
        slack = (
            10 * max(one.std(), reference.std()) / math.sqrt(draws) + 1e-3 * reference.mean().abs()
        )
        assert abs(one.mean() - reference.mean()) <= slack, f"moment {power} of the values differs"


def unwritten_part(case: Case, position: int) -> Any:
    """Marks the elements of a result that the CPU's kernel leaves as they were allocated."""
    was_on = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)  # so that new memory is filled
    try:
        filled = run(case, "cpu")[0][position].to_dense()
        filler = torch.empty((), dtype=filled.dtype)
    finally:
        torch.use_deterministic_algorithms(was_on)
    return filled.isnan() if filler.isnan() else filled == filler


def assert_same_result(
    actual: Any, expected: Any, tolerance: float, case: Case, position: int
) -> None:
    try:
        assert_same_values(actual, expected, tolerance)
    except AssertionError:
        # These kernels write every element, so a NaN or a True in their result is meant.
        if torch.Tag.pointwise in op_of(case).tags or expected.dtype == torch.bool:
            raise
        written = ~unwritten_part(case, position)
        assert_same_values(actual.to_dense()[written], expected.to_dense()[written], tolerance)


def compare(case: Case) -> None:
    if PRIVATE_OPS.search(case["op"]) and DEVICE != "cpu":
        raise CannotRun("this op depends on the kind of device")
    try:
        expected, tolerance = run(case, "cpu")
    except (RuntimeError, IndexError, ValueError, TypeError) as error:
        raise CannotRun(f"the CPU refuses these arguments: {error}") from None
    actual, _ = run(case, DEVICE)
    assert len(actual) == len(expected), "the number of results differs"
    for position, (one, reference) in enumerate(zip(actual, expected, strict=True)):
        if isinstance(reference, float | complex):
            assert one == pytest.approx(reference, rel=tolerance, nan_ok=True)
        elif not isinstance(reference, torch.Tensor):
            assert one == reference
        else:
            assert (one.dtype, one.shape) == (reference.dtype, reference.shape)
            if case["compares"] == "statistics":
                assert_same_statistics(one, reference, case["op"])
            else:
                assert_same_result(one, reference, tolerance, case, position)


@functools.cache
def wrong_part(number: int) -> str | None:
    """An op that this one decomposed into, and whose own test fails."""
    for part in CASES[number]["parts"]:
        if part not in CASES or part == number:
            continue
        if deeper := wrong_part(part):
            return deeper
        try:
            compare(CASES[part])
        except CannotRun:
            continue
        except Exception:
            return str(CASES[part]["op"])
    return None


def name_of(case: Case) -> str:
    tensors = [
        one for one in flattened(case["arguments"]) if isinstance(one, dict) and "dtype" in one
    ]
    shapes = [f"{one['dtype']}[{','.join(map(str, one['shape']))}]" for one in tensors[:3]]
    return "-".join([case["op"].replace("::", "."), *shapes, str(case["number"])])


RECORDED = r'''
@CASES@
'''  # fmt: skip
CASES = {case["number"]: case for case in map(json.loads, RECORDED.strip().splitlines())}


@pytest.fixture(scope="module", autouse=True)
def usable_device() -> None:
    torch.backends.cudnn.allow_tf32 = False
    torch.ones(1).to(DEVICE).cpu()


@pytest.mark.parametrize("case", CASES.values(), ids=name_of)
def test_op(case: Case) -> None:
    try:
        compare(case)
    except CannotRun as reason:
        pytest.skip(str(reason))
    except Exception:
        # One wrong kernel should fail its own tests, and not those of everything that calls it.
        if part := wrong_part(case["number"]):
            pytest.skip(f"it decomposes into {part}, whose own test fails")
        raise
