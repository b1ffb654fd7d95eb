"""Whole training programs, each with one silent fault or none.

The programs in silent_cases/ are model-labelled. A comment before the statement at fault gives the
finding. A correct program that looks like a fault ends with `# may be meant`.
"""

import ast
import re
from pathlib import Path

import pytest
from harness import findings, is_all_clear, messages, python_file

CASES = sorted((Path(__file__).parent / "silent_cases").glob("*.py"))
QUICK = {"actor_and_critic", "cached_generation", "feature_matching", "learned_equaliser"}


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case.stem, marks=[pytest.mark.quick] * (case.stem in QUICK))
        for case in CASES
    ],
)
def test_the_program_gets_its_answer_live_and_from_its_recording(case):
    source = case.read_text()
    done = python_file(case, trace="check,output=run.trace", warm="compiler")
    found = findings(".")
    printed = [
        f"simple-trace: {one['report'].splitlines()[0]}"
        for one in found
        if one["rule"] != "ranks_differ"
    ]
    assert sorted(set(messages(done))) == sorted(printed)
    if marker := re.search(r"# (certain|hint): (\w+)(?: of (\S+))?\n", source):
        [finding] = found
        assert (finding["rule"], finding["certain"]) == (marker[2], marker[1] == "certain")
        assert not marker[3] or any(marker[3] in name for name in finding["parameters"])
        first = source[: marker.end()].count("\n") + 1
        last = max(
            node.end_lineno
            for node in ast.walk(ast.parse(source))
            if getattr(node, "lineno", 0) == first
        )
        assert finding["at"]["file"] == str(case) and first <= finding["at"]["line"] <= last
        assert "\n  fix      " in finding["report"]
    elif marker := re.search(r"# may be meant: (\w+)", source):
        assert {(one["rule"], one["certain"]) for one in found} <= {(marker[1], False)}
    else:
        assert is_all_clear("check", ".")
