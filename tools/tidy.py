"""Runs clang-tidy on a build's translation units, except those that have passed as they are now."""

import argparse
import contextlib
import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CONFIG = ROOT / ".clang-tidy"
TIDY = ["clang-tidy-19", "--quiet", f"--config-file={CONFIG}"]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
PASSED = CACHE / "torch-simple-trace-tidy"
STAMP_LIFETIME_SECONDS = 30 * 24 * 3600

Unit = dict[str, str]  # an entry of compile_commands.json


def digest(content: bytes) -> str:
    """Leaves the checkout's path out of the hash, so that clones share their results."""
    return hashlib.sha256(content.replace(bytes(ROOT), b"")).hexdigest()


@functools.cache
def digest_of_file(path: Path) -> str:
    return digest(path.read_bytes())


def files_read_by(unit: Unit) -> list[Path]:
    words = shlex.split(unit["command"])
    words[words.index("-o") + 1] = "-"
    rule = subprocess.check_output([*words, "-M"], cwd=unit["directory"], text=True)
    return [Path(unit["directory"], name) for name in shlex.split(rule.replace("\\\n", ""))[1:]]


def passes(unit: Unit, build: Path, version: str) -> bool:
    files = [f"{path} {digest_of_file(path)}" for path in (CONFIG, *files_read_by(unit))]
    stamp = PASSED / digest(os.fsencode("\n".join([version, *TIDY, unit["command"], *files])))
    if not stamp.exists():
        checked = subprocess.run([*TIDY, "-p", build, unit["file"]], capture_output=True, text=True)
        if checked.returncode != 0:
            print(checked.stdout + checked.stderr, flush=True)
            return False
    stamp.touch()  # its time says when it was last used
    return True


def drop_unused_stamps() -> None:
    for stamp in PASSED.iterdir():
        with contextlib.suppress(FileNotFoundError):  # a run in another clone has just dropped it
            if time.time() - stamp.stat().st_mtime > STAMP_LIFETIME_SECONDS:
                stamp.unlink()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a folder with a compile_commands.json")
    parser.add_argument("pattern", nargs="?", default="", help="only the units that match this")
    arguments = parser.parse_args()
    listed = json.loads((arguments.build / "compile_commands.json").read_text())
    units = [unit for unit in listed if re.search(arguments.pattern, unit["file"])]
    if not units:
        parser.error(f"no translation unit matches {arguments.pattern!r}")
    version = subprocess.check_output([TIDY[0], "--version"], text=True)
    PASSED.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = sum(pool.map(lambda unit: passes(unit, arguments.build, version), units))
    drop_unused_stamps()
    print(f"clang-tidy: {passed} of {len(units)} translation units pass in {arguments.build}")
    return int(passed < len(units))


if __name__ == "__main__":
    sys.exit(main())
