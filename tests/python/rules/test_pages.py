"""Each rule's page is true, and `simple-trace explain` prints it."""

import re

import pytest
from harness import ROOT, command, findings, python, torchrun

MANUAL = (ROOT / "docs/rules.md").read_text()
PAGES = {page.split()[1]: page.strip() for page in re.split(r"\n(?=## )", MANUAL)[1:]}


def programs_on(page):
    """The faulty program, and the one that the page's diff makes of it."""
    faulty, diff = re.findall(r"^```(?:python|diff)\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    before, after = (
        "".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] in kept)
        for kept in ("- ", "+ ")
    )
    assert faulty.count(before) == 1
    return faulty, faulty.replace(before, after)


def findings_in(program, folder):
    options = {"trace": f"check,output={folder}/run.trace", "warm": "compiler", "check": False}
    if "init_process_group" in program:
        (folder.parent / "job.py").write_text(program)
        torchrun("job.py", **options)
    else:
        python(program, **options)
    return findings(folder)


@pytest.mark.parametrize("rule", PAGES)
def test_the_faulty_example_is_found_and_the_corrected_one_is_not(rule, tmp_path):
    faulty, corrected = programs_on(PAGES[rule])
    first = findings_in(faulty, tmp_path / "faulty")[0]
    assert first["rule"] == rule
    assert f"\n  rule     {rule} (see simple-trace explain {rule})\n" in first["report"]
    assert findings_in(corrected, tmp_path / "corrected") == []


@pytest.mark.quick
def test_the_manual_has_the_pages_of_the_rules():
    remedy = "run: .venv/bin/simple-trace explain --all >docs/rules.md"
    assert command("explain", "--all").stdout == MANUAL, remedy


@pytest.mark.quick
def test_explain_lists_the_rules_and_prints_each_page():
    listed = [line.split(maxsplit=1) for line in command("explain").stdout.splitlines()]
    assert listed == [[rule, page.splitlines()[2]] for rule, page in PAGES.items()]
    for rule, page in PAGES.items():
        assert command("explain", f" {rule.upper()}").stdout == page + "\n"
        assert re.findall("^### (.*)", page, re.MULTILINE) == [
            "Faulty",
            "Corrected",
            "When it may be wrong",
        ]


@pytest.mark.quick
def test_an_unknown_rule_is_refused_with_the_nearest():
    done = command("explain", "stale-gradients", check=False)
    assert done.returncode == 2 and "did you mean 'stale_gradient'" in done.stderr
