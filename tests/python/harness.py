"""Runs traced programs and parses the text trace."""

import contextlib
import dataclasses
import json
import os
import re
import subprocess
import sys
import textwrap
import time
from collections import defaultdict
from pathlib import Path

import pytest
from warm import warm_python

ROOT = Path(__file__).parents[2]
PROGRAMS = Path(__file__).parent / "programs"
SWEEPS = ROOT / "tests/sweeps"
CPP_BUILD = ROOT / os.environ.get("CPP_BUILD", f"build/cpp-{Path(sys.prefix).name}")
CPP_EXAMPLES = CPP_BUILD / "examples/cpp"
LATE_DEVICE = {
    "PYTHONPATH": str(PROGRAMS),
    "LATE_DEVICE_LIBRARY": str(CPP_BUILD / "tests/cpp/liblate_device.so"),
}

# For a test that is long, or that compiles or downloads something on a machine with empty caches.
long_limit = pytest.mark.timeout(600)

LINE = re.compile(
    r"(?:\[rank (?P<rank>\d+)\] )?\[(?P<pid>\d+)\.(?P<tid>\d+)\] (?P<indent>(?:  )*)"
    r"(?P<verb>Call into|Step out of) OP: (?P<op>\S+) -> (?P<kernel>\S+) \(#(?P<index>\d+)\)"
    r"(?: \| (?P<details>.*))?"
)


@dataclasses.dataclass
class Call:
    op: str
    kernel: str
    index: int
    depth: int
    pid: int
    tid: int
    rank: int | None
    arguments: str
    parent: "Call | None" = dataclasses.field(repr=False)
    results: str | None = None

    def statistic(self, name):
        return re.search(rf"(?:^| ){re.escape(name)}=([^\s,\]]+)", self.results)[1]


def parse(text, *, filtered=False, finished=True):
    """The calls in a trace, after checking that no line is torn and all nest properly."""
    calls = []
    stacks = defaultdict(list)
    next_index = defaultdict(int)
    for line in text.splitlines():
        if " OP: " not in line:
            continue
        match = LINE.fullmatch(line)
        assert match and line.count(" OP: ") == 1, f"torn line: {line[:300]}"
        thread = int(match["pid"]), int(match["tid"])
        stack = stacks[thread]
        head = match["op"], match["kernel"], int(match["index"]), len(match["indent"]) // 2
        if match["verb"] == "Call into":
            rank = match["rank"] and int(match["rank"])
            call = Call(*head, *thread, rank, match["details"] or "", stack[-1] if stack else None)
            assert filtered or (call.index, call.depth) == (next_index[thread], len(stack)), line
            next_index[thread] = call.index + 1
            stack.append(call)
            calls.append(call)
        else:
            call = stack.pop()
            assert (call.op, call.kernel, call.index, call.depth) == head, line
            call.results = match["details"] or ""
    assert not (finished and any(stacks.values())), "some calls never stepped out"
    return calls


def sampled(cases, *, ci):
    """Cases for parametrize(). Those whose first value is not in `ci` are left to the sweep."""
    rows = [case if isinstance(case, tuple) else (case,) for case in cases]
    assert set(ci) <= {row[0] for row in rows}
    return [pytest.param(*row, marks=() if row[0] in ci else pytest.mark.sweep) for row in rows]


def names(calls, depth=None):
    return [call.op for call in calls if depth in (None, call.depth)]


def find(calls, op, kernel=None):
    found = [call for call in calls if call.op == op and kernel in (None, call.kernel)]
    assert found, f"{op} -> {kernel} is not among {sorted({(c.op, c.kernel) for c in calls})}"
    return found[0]


def run(*words, trace=None, env=None, check=True, **options):
    environment = os.environ | (env or {}) | ({} if trace is None else {"SIMPLE_TRACE": trace})
    done = subprocess.run(
        list(map(str, words)),
        env=environment,
        capture_output=True,
        text=True,
        **options,
    )
    assert not check or done.returncode == 0, done.stderr[-3000:] + done.stdout[-1000:]
    return done


def interpreter(warm):
    """The real Python, or with a key of warm.PRELOADED, one that skips those imports."""
    return str(warm_python(warm)) if warm else sys.executable


def python_file(script, *arguments, warm=None, **options):
    return run(interpreter(warm), script, *arguments, **options)


def python(code, *arguments, **options):
    """Runs `code` as a script in the current folder, which is the test's own."""
    Path("script.py").write_text(textwrap.dedent(code))
    return python_file("script.py", *arguments, **options)


def torchrun(script, *arguments, env=None, warm=None, **options):
    launcher = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d"
    loopback = "--rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    words = interpreter(warm), *launcher.split(), *loopback.split(), script, *arguments
    for_ranks = {"GLOO_SOCKET_IFNAME": "lo", "PYTHON_EXEC": interpreter(warm)}
    return run(*words, env=for_ranks | (env or {}), **options)


@contextlib.contextmanager
def running_ranks(*words, ranks, options, folder=".", env=None):
    """Starts the ranks with no launcher, so that nothing stops one when another fails."""
    variables = (env or {}) | {
        "WORLD_SIZE": str(ranks),
        "GLOO_SOCKET_IFNAME": "lo",
        "SIMPLE_TRACE": f"output={Path(folder, 'run.trace')}{options}",
    }
    started = [
        subprocess.Popen(
            words, env=os.environ | variables | {"RANK": str(rank)}, stdout=subprocess.PIPE
        )
        for rank in range(ranks)
    ]
    try:
        # Until every rank has written its header, the command rightly calls the job incomplete.
        files = [Path(folder, f"run.rank{rank}.trace") for rank in range(ranks)]
        eventually(all, lambda: [file.exists() and file.stat().st_size > 0 for file in files])
        yield started
    finally:
        for process in started:
            process.kill()
        # A warm program dies a moment after its client, and only then does its output end.
        for process in started:
            process.communicate()


def command(*arguments, **options):
    return run(Path(sys.prefix) / "bin" / "simple-trace", *arguments, **options)


def findings(*arguments):
    """What `simple-trace check` finds, after checking that its exit status agrees."""
    done = command("check", *arguments, "--json", check=False)
    assert done.returncode in (0, 1), done.stderr
    found = json.loads(done.stdout)["findings"]
    assert done.returncode == any(one["certain"] for one in found)
    return found


def assert_verdict(found, rule, verdict):
    """A verdict is None, or "certain" or "hint" and then some words of the report."""
    kind, _, words = (verdict or "").partition(" ")
    reports = "\n".join(one["report"] for one in found)
    expected = [(rule, kind == "certain")] if verdict else []
    assert [(one["rule"], one["certain"]) for one in found] == expected, reports
    assert words in reports, reports


def cases(table):
    """Parametrises a test with a table from names to programs and their verdicts."""
    return pytest.mark.parametrize(("program", "verdict"), table.values(), ids=table)


def eventually(holds, look=lambda: findings(".")):
    """What `look` returns, as soon as `holds` is true of it."""
    deadline = time.monotonic() + 60
    while not holds(found := look()):
        assert time.monotonic() < deadline, found
        time.sleep(0.1)
    return found


def is_all_clear(*arguments):
    """Whether the command finds nothing, and has neither lost nor skipped anything."""
    text = command(*arguments).stdout
    return bool(re.fullmatch(r"(Nothing was found|No NaN or Inf did harm)\.\nChecked .*\n", text))


def without_ids(calls):
    """For comparing calls that did the same to different tensors."""
    return json.loads(json.dumps(list(calls)), object_hook=lambda fields: fields | {"id": None})


def enclosing(events):
    """Each slice of a timeline with the names of those around it, after checking that they nest."""
    stacks = {}
    slices = [event for event in events if event["ph"] == "X"]
    for event in sorted(slices, key=lambda one: (one["ts"], -one["dur"])):
        start, length = round(1000 * event["ts"]), round(1000 * event["dur"])
        stack = stacks.setdefault(event["tid"], [])
        while stack and stack[-1][0] <= start:
            stack.pop()
        assert start >= 0 and length >= 0 and (not stack or start + length <= stack[-1][0])
        yield event, [name for _, name in stack]
        stack.append((start + length, event["name"]))


def line_of(text, file):
    """The number of the first line in `file` that ends with `text`."""
    lines = Path(file).read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(text))


def messages(done):
    return [line for line in done.stderr.splitlines() if line.startswith("simple-trace:")]


def link_examples():
    """Makes the current folder look like the checkout, with the C++ examples built."""
    Path("examples").symlink_to(ROOT / "examples")
    Path("build").mkdir()
    Path("build/examples").symlink_to(CPP_EXAMPLES)


def python_with_late_device(code, warm="torch", **options):
    """Like python(), but imports torch, st and the test accelerator of tests/cpp/programs."""
    prelude = "from late_device import backend, torch; import torch_simple_trace as st\n"
    return python(prelude + textwrap.dedent(code), env=LATE_DEVICE, warm=warm, **options)
