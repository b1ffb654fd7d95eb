"""Runs public libraries untraced and under `check`, and compares the results and the findings.

Each file in drivers/ uses one library as its documentation does. The exit status is 1 if a result
changes, evidence is lost, an expected finding is missing, there is a certain false alarm, or more
than one library in ten gets a hint that asks for nothing.
"""

import argparse
import ast
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
ENVIRONMENT = HERE.parents[2] / "build" / f"corpus-{Path(sys.prefix).name}"
PYTHON = ENVIRONMENT / "bin" / "python"
COMMAND = Path(sys.prefix) / "bin" / "simple-trace"


@dataclass
class Driver:
    path: Path

    def constant(self, name: str) -> list[Any]:
        """A list at the top of the driver, which cannot be imported before it is installed."""
        for statement in ast.parse(self.path.read_text()).body:
            match statement:
                case ast.Assign([ast.Name(target)], value) if target == name:
                    return list(ast.literal_eval(value))
        return []


@dataclass
class Score:
    failures: list[str] = field(default_factory=list)
    changed_results: list[str] = field(default_factory=list)
    false_alarms: list[str] = field(default_factory=list)
    needless_hints: list[str] = field(default_factory=list)
    true_findings: list[str] = field(default_factory=list)


def install(drivers: list[Driver]) -> None:
    """Puts the libraries in an environment of their own, which shares torch and the tracer."""
    if not PYTHON.exists():
        venv.create(ENVIRONMENT, symlinks=True, with_pip=True)
    packages = sysconfig.get_path("purelib", vars={"base": ENVIRONMENT})
    shared = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n"
    (Path(packages) / "shared.pth").write_text(shared)
    names = sorted({name for driver in drivers for name in driver.constant("PACKAGES")})
    pip = [str(PYTHON), "-m", "pip", "install", "--quiet"]
    subprocess.run([*pip, "--constraint", str(HERE / "versions.txt"), *names], check=True)


def results_of(driver: Driver, folder: Path, options: str) -> dict[str, str]:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    subprocess.run(
        [PYTHON, HERE / "drive.py", driver.path],
        cwd=folder,
        env=os.environ | {"SIMPLE_TRACE": options, "PYTHONHASHSEED": "0"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=True,
    )
    return dict(json.loads((folder / "results.json").read_text()))


def score(driver: Driver, folder: Path) -> Score:
    expected = driver.constant("EXPECTED")
    # A running program is judged on less evidence than its recording, so both are tested.
    check = "check" if any(kind == "certain" for _, kind, _ in expected) else "check=raise"
    try:
        untraced = results_of(driver, folder / "untraced", "")
        traced = results_of(driver, folder / "traced", f"{check},output=recording/run.trace")
    except subprocess.CalledProcessError as error:
        return Score(failures=[f"the driver failed:\n{error.stderr[-3000:]}"])
    command = [str(COMMAND), "check", "--json", str(folder / "traced" / "recording")]
    verdict = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)

    result = Score(changed_results=sorted({key for key, _ in untraced.items() ^ traced.items()}))
    if verdict["incomplete"]:
        result.failures.append(verdict["incomplete"])
    missing = set(expected)
    for finding in verdict["findings"]:
        matches = {
            (rule, kind, text)
            for rule, kind, text in expected
            if (rule, kind == "certain") == (finding["rule"], finding["certain"])
            and text in finding["report"]
        }
        missing -= matches
        unexpected = result.false_alarms if finding["certain"] else result.needless_hints
        (result.true_findings if matches else unexpected).append(finding["report"])
    result.failures += [f"an expected finding is missing: {each}" for each in sorted(missing)]
    return result


def main() -> int:
    every = {path.stem.removeprefix("use_"): path for path in sorted(HERE.glob("drivers/*.py"))}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="*", metavar="LIBRARY", help="by default, all")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keeps the recordings there")
    parser.add_argument("--jobs", type=int, default=2, help="how many drivers run at once")
    arguments = parser.parse_args()
    names = arguments.libraries or list(every)
    if unknown := set(names) - set(every):
        parser.error(f"there is no driver for {', '.join(unknown)}; choose from {', '.join(every)}")
    install([Driver(every[name]) for name in names])

    def run(name: str) -> Score:
        with tempfile.TemporaryDirectory() as scratch:
            return score(Driver(every[name]), (arguments.keep or Path(scratch)).resolve() / name)

    libraries_with: dict[str, list[str]] = {kind: [] for kind in vars(Score())}
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for name, result in zip(names, pool.map(run, names), strict=True):
            found = {kind: texts for kind, texts in vars(result).items() if texts}
            print(f"{name}: {', '.join(found).replace('_', ' ') or 'nothing'}", flush=True)
            for kind, texts in found.items():
                libraries_with[kind].append(name)
                print(*texts, sep="\n")

    print(f"\n{len(names)} libraries")
    for kind, those in libraries_with.items():
        print(f"{len(those)} with {kind.replace('_', ' ')}", *those, sep="\n  ")
    wrong = any(libraries_with[kind] for kind in ("failures", "changed_results", "false_alarms"))
    return int(wrong or 10 * len(libraries_with["needless_hints"]) > len(names))


if __name__ == "__main__":
    sys.exit(main())
