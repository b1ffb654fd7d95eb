"""Checks that the folders of csrc/ include each other in one direction only."""

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# A folder may include only itself and those before it. The folders that match a * come in no order,
# so none of them may include another.
LAYERS = [
    "base",
    "stats",
    "stats/cuda",
    "recording/files",
    "event",
    "report",
    "tree",
    "recording",
    "recording/write",
    "recording/read",
    "dump",
    "model",
    "summary",
    "diff",
    "check",
    "rules",
    "rules/*",
    "job",
    "page",
    "session",
    "cli",
    "capture",
    "capture/storages",
    "capture/describe",
    "capture/locate",
    "capture/collectors/stats",
    "capture/collectors/memory",
    "capture/collectors/training",
    "capture/collectors/dumps",
    "capture/collectors",
    "capture/intercept",
]
VISIBLE_TO_CAPTURE = {"base", "stats", "event", "session", "capture"}
TORCH_FOLDERS = {"ATen", "c10", "torch"}
INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)

Includes = dict[Path, list[Path]]  # all paths are relative to csrc/


def read_includes(root: Path) -> Includes:
    includes: Includes = {}
    for source in sorted(root.rglob("*")):
        if source.suffix not in (".h", ".cpp", ".cuh"):
            continue
        names = INCLUDE.findall(source.read_text())
        includes[source.relative_to(root)] = [
            beside.resolve().relative_to(root)
            if (beside := source.parent / name).is_file()
            else Path(name)
            for name in names
        ]
    return includes


def folder_of(file: Path) -> Path:
    """The folders inside diff/ and cli/ are parts of those."""
    depth = {"diff": 1, "cli": 1, "capture": 3}.get(file.parts[0], 2)
    return Path(*file.parent.parts[:depth])


def layer_of(file: Path) -> int | None:
    for name in folder_of(file).as_posix(), (folder_of(file).parent / "*").as_posix():
        if name in LAYERS:
            return LAYERS.index(name)
    return None


def reachable_from(file: Path, includes: Includes) -> set[Path]:
    seen: set[Path] = set()
    pending = [file]
    while pending:
        new = set(includes.get(pending.pop(), [])) - seen
        seen |= new
        pending += new
    return seen & includes.keys()


def violations(includes: Includes) -> Iterator[str]:
    for file, included in includes.items():
        layer = layer_of(file)
        if layer is None:
            yield f"{file} is in no layer: add its folder to LAYERS"
            continue
        in_capture = file.parts[0] == "capture"
        for other in included:
            if other.parts[0] in TORCH_FOLDERS and not in_capture:
                yield f"{file} includes {other}, but only capture/ may use torch's headers"
            if other in includes and folder_of(other) != folder_of(file):
                other_layer = layer_of(other)
                if other_layer is not None and other_layer >= layer:
                    yield f"{file} includes {other}, whose folder does not come before its own"
        for other in sorted(reachable_from(file, includes)) if in_capture else []:
            if other.parts[0] not in VISIBLE_TO_CAPTURE:
                yield f"{file} reaches {other}, but capture/ must know no rule or file format"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csrc", type=Path, nargs="?", default=Path(__file__).parent.parent / "csrc")
    includes = read_includes(parser.parse_args().csrc.resolve())
    if not includes:
        parser.error("that folder has no C++ sources")
    found = list(violations(includes))
    print(*found, f"layers: {len(found)} violations in {len(includes)} files", sep="\n")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
