"""Compiles the capture layer against the installed torch, once for each build of torch.

Boxed fallbacks are not part of libtorch's stable ABI, so a wheel can carry this part compiled only
for releases of torch that are known when it is made.
"""

import contextlib
import fcntl
import gzip
import hashlib
import importlib.util
import os
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from torch_simple_trace import _console, _native

_PACKAGE = Path(_native.__file__).parent
_SOURCES = _PACKAGE / "_sources"
_LIBRARY = "libsimple_trace.so"
_FLAGS = ["-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", "-fno-plt"]
_CHECKSUM_SIZE = hashlib.sha256().digest_size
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
    name = f"torch-{version}-{_fingerprint(torch_root)}"
    refusals = []
    for cache in _caches():
        built = cache / name / _LIBRARY
        try:
            if not _is_whole(built):
                _build_once(torch_root, version, built)
            return built
        except OSError as error:
            refusals.append(f"{cache} ({error.strerror})")
    raise RuntimeError(
        f"cannot build in {' or '.join(refusals) or 'any folder'}: "
        f"point XDG_CACHE_HOME at a writable folder, {_RETRY}"
    )


def libraries() -> list[Path]:
    """What a native program must load, each after those that it needs. Raises RuntimeError."""
    built = library()
    import torch

    torch_cpu = Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"
    return [torch_cpu, _PACKAGE / "libsimple_trace_core.so", built]


def build_into_package(torch_root: Path) -> None:
    """Compiles the library that a wheel carries, for a torch that need not be installed."""
    ready = _PACKAGE / _ready_built_name(torch_root)
    ready.parent.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp())  # it stays if the log is needed
    _compile(torch_root, f"in {torch_root}", folder / _LIBRARY, folder / "build.log")
    shutil.move(folder / _LIBRARY, ready)
    shutil.rmtree(folder)


def _ready_built_name(torch_root: Path) -> Path:
    """PyTorch's builds of one commit have one C++ interface, whichever accelerator they are for."""
    about = runpy.run_path(str(torch_root / "version.py"))
    release = about["__version__"].partition("+")[0]
    commit = f"{about.get('git_version')}"[:12] + ("-debug" if about.get("debug") else "")
    return Path("_ready_built") / f"torch-{release}-{commit}" / _LIBRARY


def _caches() -> Iterator[Path]:
    """The folders to try, in order. A container or batch job often has no writable home folder."""
    home = os.path.expanduser("~")  # noqa: PTH111  (Path.home() raises if there is none)
    if chosen := os.environ.get("XDG_CACHE_HOME"):
        yield Path(chosen) / "torch-simple-trace"
    elif os.path.isdir(home):  # noqa: PTH112  (Path's raises if it may not look)
        yield Path(home) / ".cache" / "torch-simple-trace"
    try:
        private = Path(tempfile.gettempdir()) / f"torch-simple-trace-{os.getuid()}"
        private.mkdir(mode=0o700, exist_ok=True)
        status = private.lstat()
    except OSError:
        return
    # Another user could have put a library of their own there.
    if status.st_uid == os.getuid() and status.st_mode & 0o077 == 0:
        yield private


def _is_whole(built: Path) -> bool:
    """Checks the checksum at the library's end, since loading a truncated one would crash."""
    try:
        contents = built.read_bytes()
    except FileNotFoundError:
        return False
    return contents[-_CHECKSUM_SIZE:] == hashlib.sha256(contents[:-_CHECKSUM_SIZE]).digest()


def _build_once(torch_root: Path, version: str, built: Path) -> None:
    built.parent.mkdir(parents=True, exist_ok=True)
    with built.with_name("lock").open("w") as lock:
        # The lock only avoids duplicate builds. It may not work across hosts, so each build also
        # uses its own temporary folder.
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        if _is_whole(built):
            return
        with tempfile.TemporaryDirectory(dir=built.parent, ignore_cleanup_errors=True) as folder:
            unfinished = Path(folder) / built.name
            if (ready := _PACKAGE / f"{_ready_built_name(torch_root)}.gz").is_file():
                contents = gzip.decompress(ready.read_bytes())
            else:
                _compile(torch_root, version, unfinished, built.with_name("build.log"))
                contents = unfinished.read_bytes()
            unfinished.write_bytes(contents + hashlib.sha256(contents).digest())
            if not _is_whole(built):  # another host may have finished, and be using its copy
                unfinished.replace(built)


def _fingerprint(torch_root: Path) -> str:
    """A hash that changes whenever torch's build, our flags or our sources change."""
    size = (torch_root / "lib" / "libtorch_cpu.so").stat().st_size
    digest = hashlib.sha256(f"{os.uname().machine} {size} {_FLAGS}".encode())
    for path in [torch_root / "version.py", *sorted(_SOURCES.rglob("*.*"))]:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _compile(torch_root: Path, label: str, built: Path, log: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(compiler[0]) is None:
        raise RuntimeError(
            f"the tracer must be compiled for torch {label}, but there is no '{compiler[0]}': "
            f"install a C++20 compiler (apt install g++) or set CXX, {_RETRY}"
        )
    if os.isatty(2):
        _console.report(f"compiling for torch {label}, once only; this takes under a minute")
    # One translation unit, since parsing torch's headers is most of the work.
    unit = built.with_name("capture.cpp")
    names = sorted(path.relative_to(_SOURCES) for path in _SOURCES.glob("capture/**/*.cpp"))
    unit.write_text("".join(f'#include "{name}"\n' for name in names))
    # No run path is needed: these libraries are loaded before this one is.
    command = [
        *compiler,
        *_FLAGS,
        *("-shared", f"-Wl,-soname,{built.name}", "-Wl,--no-undefined", "-Wl,-z,nodelete"),
        *(f"-I{_SOURCES}", "-isystem", str(torch_root / "include"), str(unit)),
        *(f"-L{_PACKAGE}", f"-L{torch_root / 'lib'}"),
        *("-lsimple_trace_core", "-ltorch_cpu", "-lc10", "-ldl", "-pthread"),
        *("-o", str(built)),
    ]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode != 0:
        log.write_bytes(done.stdout + done.stderr)
        raise RuntimeError(
            f"compiling the tracer for torch {label} failed (see {log}): "
            f"upgrade torch-simple-trace or set CXX to a C++20 compiler, {_RETRY}"
        )
