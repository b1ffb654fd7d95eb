"""Runs PyTorch's OpInfo samples untraced and under `norms,hashes`, and reports any difference.

Results, gradients, inputs, RNG state, version counters, aliasing and exceptions are compared, bit
for bit. Each op's plain recording, whose calls are predicted, is also compared with one that
describes every call. The exit status is 1 if anything differs.
"""

import argparse
import contextlib
import itertools
import random
import shutil
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch_simple_trace as st
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

DTYPES = torch.float32, torch.int64, torch.complex64, torch.bfloat16


def contents(value: object) -> object:
    if not isinstance(value, torch.Tensor) or value.is_meta:
        return repr(value)
    dense = value.detach().to_dense().resolve_conj().resolve_neg()
    flat = torch.empty(dense.numel(), dtype=dense.dtype).copy_(dense.reshape(-1))
    strides = value.stride() if value.layout == torch.strided else None
    grad_fn = type(value.grad_fn).__name__
    return value.dtype, value.shape, strides, grad_fn, flat.view(torch.uint8).numpy().tobytes()


def tensors_in(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """A new leaf with the same strides. The whole storage is copied, since as_strided reads it."""
    source = tensor.detach()
    if source.layout != torch.strided or source.is_meta or source.is_conj() or source.is_neg():
        return source.clone().requires_grad_(tensor.requires_grad)
    storage = source.untyped_storage().clone()
    copy = source.new_empty(0).set_(storage, source.storage_offset(), source.shape, source.stride())
    return copy.requires_grad_(tensor.requires_grad)


def observe(op: Any, variant: str, sample: Any) -> dict[str, object]:
    """Everything about one call that a program could notice."""
    with st.no_trace():
        given = [sample.input, *sample.args], dict(sample.kwargs)
        args, kwargs = tree_map_only(torch.Tensor, copy_of, given)
    inputs = tensors_in((args, kwargs))
    torch.manual_seed(0)
    result: object = None
    gradients: object = None
    error = None
    try:
        with torch.set_grad_enabled(variant == "plain"):
            if variant == "out":
                kwargs["out"] = tree_map_only(torch.Tensor, torch.zeros_like, op(*args, **kwargs))
            result = (op.inplace_variant if variant == "inplace" else op)(*args, **kwargs)
        roots = [t for t in tensors_in(result) if t.requires_grad]
        leaves = [t for t in inputs if t.requires_grad]
        if roots and leaves:
            seeds = [torch.ones_like(root) for root in roots]
            gradients = torch.autograd.grad(roots, leaves, seeds, allow_unused=True)
    except Exception as raised:
        error = type(raised), str(raised).partition("\n")[0]
    with st.no_trace():
        everything = inputs + tensors_in((kwargs.get("out"), result))
        identities = [id(t) for t in everything]
        storages = [t.untyped_storage()._cdata for t in everything if t.layout == torch.strided]
        return {
            "exception": error,
            "results": [contents(leaf) for leaf in tree_leaves(result)],
            "gradients": [contents(leaf) for leaf in tree_leaves(gradients)],
            "inputs": [contents(t) for t in inputs],
            "random state": torch.get_rng_state().numpy().tobytes(),
            "versions": [t._version for t in everything],
            "aliasing": [[seen.index(one) for one in seen] for seen in (identities, storages)],
        }


def cases(op: Any, limit: int | None) -> Iterator[tuple[str, Any]]:
    variants = ["plain"] + ["inplace"] * bool(op.inplace_variant) + ["out"] * op.supports_out
    torch.manual_seed(0)
    supported = op.supported_dtypes("cpu")
    for dtype in [d for d in DTYPES if d in supported] or sorted(supported, key=str)[:1]:
        grad = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
        samples = op.sample_inputs("cpu", dtype, requires_grad=grad)
        yield from itertools.product(variants, itertools.islice(samples, limit))
    if op.error_inputs_func is not None:
        for error in itertools.islice(op.error_inputs("cpu"), limit):
            yield "plain", error.sample_input


def differences(op: Any, variant: str, sample: Any, trace: Path) -> list[str] | None:
    """What tracing changes, or None if untraced runs differ from each other."""

    def run(traced: bool) -> dict[str, object]:
        tracing = st.simple_trace(norms=True, hashes=True, output=trace)
        with tracing if traced else contextlib.nullcontext():
            return observe(op, variant, sample)

    plain, traced = run(False), run(True)
    if "empty" in op.name:  # uninitialised memory
        del plain["results"]
    changed = [aspect for aspect in plain if plain[aspect] != traced[aspect]]
    if not changed:
        return []
    again = [run(False) for _ in range(20)]
    unsteady = all(any(other[aspect] != plain[aspect] for other in again) for aspect in changed)
    return None if unsteady else changed


def is_recorded_alike(op: Any, samples: list[tuple[str, Any]], folder: Path) -> bool:
    def calls(**options: Any) -> list[dict[str, object]]:
        trace = Path(tempfile.mkdtemp(dir=folder)) / "run.trace"
        with st.simple_trace(output=trace, **options):
            for variant, sample in samples:
                observe(op, variant, sample)
        loaded = st.load(trace) if trace.exists() else []
        timeless = [{**call, "time_ns": 0, "duration_ns": 0} for call in loaded]
        shutil.rmtree(trace.parent)
        return timeless

    return calls() == calls(memory=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", type=int, help="a seeded choice of this many ops (default: all)")
    parser.add_argument("--samples", type=int, help="for each op and dtype (default: all)")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)

    ops = [op for op in op_db if op.supported_dtypes("cpu")]
    ops = random.Random(0).sample(ops, arguments.ops) if arguments.ops else ops
    total = 0
    differing: Counter[str] = Counter()
    unsteady: Counter[str] = Counter()
    unseen = []
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder) / "trace.txt"
        for op in ops:
            samples = list(cases(op, arguments.samples))
            for variant, sample in samples:
                total += 1
                changed = differences(op, variant, sample, trace)
                if changed is None:
                    unsteady[op.full_name] += 1
                elif changed:
                    differing[f"{op.full_name} ({variant}): {', '.join(changed)}"] += 1
            if not is_recorded_alike(op, samples, trace.parent):
                differing[f"{op.full_name}: its plain recording"] += 1
            if not trace.exists():
                unseen.append(op.full_name)
            trace.unlink(missing_ok=True)

    print(f"torch {torch.__version__}: {len(ops)} ops, {total} cases, {differing.total()} differ")
    print("differ:", dict(differing))
    print("differ between untraced runs too:", dict(unsteady))
    print("left no trace:", unseen)
    sys.exit(1 if differing else 0)


if __name__ == "__main__":
    main()
