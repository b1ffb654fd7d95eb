"""Records PyTorch's OpInfo samples, and runs the tests that `ops --tests` writes for them.

They run on the CPU against itself, so any failure or crash is a fault of the written tests. The
arguments after the known ones go to pytest, whose exit status is returned.
"""

import argparse
import contextlib
import itertools
import random
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch_simple_trace as st
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves


def samples_of(op: Any, count: int) -> Iterator[Any]:
    dtype = min(op.supported_dtypes("cpu"), key=lambda one: (one != torch.float32, str(one)))
    yield from itertools.islice(op.sample_inputs("cpu", dtype, op.supports_autograd), count)
    for layout in torch.sparse_coo, torch.sparse_csr:
        if op.supports_sparse_layout(layout):
            yield from itertools.islice(op.sample_inputs_sparse(layout, "cpu", dtype), count)


def record(ops: list[Any], count: int, path: Path) -> None:
    for op in ops:
        samples: list[Any] = []
        with contextlib.suppress(Exception):  # some have no samples for the CPU or for a layout
            samples.extend(samples_of(op, count))
        for sample in samples:
            with contextlib.suppress(Exception), st.simple_trace(norms=True, output=path):
                results = tree_leaves(op(sample.input, *sample.args, **sample.kwargs))
                results = [one for one in results if getattr(one, "requires_grad", False)]
                torch.autograd.backward(results, [torch.ones_like(one) for one in results])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", type=int, default=len(op_db), help="how many, chosen at random")
    parser.add_argument("--samples", type=int, default=4, help="for each op and layout")
    parser.add_argument("--seed", type=int, default=0)
    arguments, for_pytest = parser.parse_known_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        ops = random.Random(arguments.seed).sample(op_db, arguments.ops)
        record(ops, arguments.samples, Path(folder) / "run.trace")
        command = Path(sys.executable).with_name("simple-trace")
        subprocess.run([command, "ops", "run.trace", "--tests", "t.py"], cwd=folder, check=True)
        pytest = [sys.executable, "-m", "pytest", "-q", "--disable-warnings", "t.py", *for_pytest]
        return subprocess.run(pytest, cwd=folder).returncode


if __name__ == "__main__":
    sys.exit(main())
