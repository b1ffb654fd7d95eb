"""Runs one driver of the corpus, and writes a digest of each of its results to results.json."""

import hashlib
import json
import random
import runpy
import sys
from pathlib import Path

import numpy as np
import torch
import torch_simple_trace as st
from torch.utils._pytree import keystr, tree_leaves_with_path


def digest(value: object) -> str:
    if isinstance(value, torch.Tensor):
        value = value.detach().to_dense().contiguous().reshape(-1).view(torch.uint8).numpy()
    data = value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode()
    return hashlib.sha256(data).hexdigest()


def main() -> None:
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    # Several libraries still decorate functions with this, which torch has removed.
    vars(torch.jit).setdefault("script", lambda function: function)
    results = runpy.run_path(sys.argv[1])["run"]()
    with st.no_trace():
        leaves = tree_leaves_with_path({"results": results, "generator": torch.get_rng_state()})
        digests = {keystr(path): digest(leaf) for path, leaf in leaves}
    Path("results.json").write_text(json.dumps(digests))


if __name__ == "__main__":
    main()
