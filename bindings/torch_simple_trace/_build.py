"""Compiles the dispatch layer against the installed torch, once for each build of torch.

Boxed fallbacks are outside libtorch's stable ABI, so no wheel can carry this part ready-made.
"""

import fcntl
import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from torch_simple_trace import _console, _native

_PACKAGE = Path(_native.__file__).parent
_SOURCES = _PACKAGE / "_sources"
_FLAGS = ["-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-fvisibility=hidden"]
_OLDEST_TORCH = (2, 10)
_RETRY = f"then run: {shlex.quote(sys.executable)} -m torch_simple_trace build"


def library() -> Path:
    """The library for the installed torch, compiled now if need be. Raises RuntimeError."""
    if importlib.util.find_spec("torch") is None:
        raise RuntimeError("tracing needs torch: pip install torch")
    import torch

    version = str(torch.__version__)
    if tuple(int(part) for part in version.split(".")[:2]) < _OLDEST_TORCH:
        raise RuntimeError(f"torch {version} is too old: upgrade to 2.10 or newer")
    torch_root = Path(torch.__file__).parent
    folder = _cache() / f"torch-{version}-{_fingerprint(torch_root)}"
    built = folder / "libsimple_trace.so"
    if built.exists():
        return built
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not built.exists():
                _compile(torch_root, version, built)
    except OSError as error:
        raise RuntimeError(
            f"cannot build in {folder} ({error.strerror}): "
            f"point XDG_CACHE_HOME at a writable folder, {_RETRY}"
        ) from error
    return built


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "torch-simple-trace"


def _fingerprint(torch_root: Path) -> str:
    """Changes with torch's build and with anything here that is compiled."""
    size = (torch_root / "lib" / "libtorch_cpu.so").stat().st_size
    digest = hashlib.sha256(f"{os.uname().machine} {size} {_FLAGS}".encode())
    for path in [torch_root / "version.py", *sorted(_SOURCES.rglob("*.*"))]:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _compile(torch_root: Path, version: str, built: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(compiler[0]) is None:
        raise RuntimeError(
            f"the tracer must be compiled for torch {version}, but there is no '{compiler[0]}': "
            f"install a C++20 compiler (apt install g++) or set CXX, {_RETRY}"
        )
    if os.isatty(2):
        _console.report(f"compiling for torch {version}, once only; this takes under a minute")
    # One translation unit, since parsing torch's headers is most of the work.
    unit = built.with_name("dispatch.cpp")
    names = sorted(path.name for path in (_SOURCES / "dispatch").glob("*.cpp"))
    unit.write_text("".join(f'#include "dispatch/{name}"\n' for name in names))
    unfinished = built.with_suffix(".part")
    log = built.with_name("build.log")
    # No run path is needed: these libraries are loaded before this one is.
    command = [
        *compiler,
        *_FLAGS,
        *("-shared", f"-Wl,-soname,{built.name}", "-Wl,--no-undefined"),
        *(f"-I{_SOURCES}", "-isystem", str(torch_root / "include"), str(unit)),
        *(f"-L{_PACKAGE}", f"-L{torch_root / 'lib'}"),
        *("-lsimple_trace_core", "-ltorch_cpu", "-lc10", "-ldl", "-pthread"),
        *("-o", str(unfinished)),
    ]
    with log.open("w") as output:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    if done.returncode != 0:
        raise RuntimeError(
            f"compiling the tracer for torch {version} failed (see {log}): "
            f"upgrade torch-simple-trace or set CXX to a C++20 compiler, {_RETRY}"
        )
    unfinished.replace(built)
