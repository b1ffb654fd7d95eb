"""`ignore=` drops a rule's findings, everywhere or at a line, live and from a recording."""

import json
import warnings

import pytest
import torch
import torch_simple_trace as st
from harness import command, findings, line_of

pytestmark = pytest.mark.quick


def two_faults_at_one_line():
    column, vector = torch.zeros(4, 1), torch.ones(4)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.nn.functional.mse_loss(column.log(), vector).item()  # both faults


LINE = f"test_ignore.py:{line_of('# both faults', __file__)}"


@pytest.mark.parametrize(
    ("value", "left"),
    [
        ("nan", {"broadcast"}),
        ("Broadcast", {"nan"}),
        (f"nan:{LINE}", {"broadcast"}),
        ("broadcast:test_*.py", {"nan"}),
        (LINE, set()),
        (f"spike:{LINE}", {"nan", "broadcast"}),
        ("nan:test_ignore.py:1", {"nan", "broadcast"}),
        ("brodcast", {"nan", "broadcast"}),
    ],
)
def test_a_value_drops_what_it_names_or_is_reported(value, left, capfd):
    with st.simple_trace(check=True, ignore=value, output="ignoring.trace"):
        two_faults_at_one_line()
    printed = capfd.readouterr().err
    with st.simple_trace(norms=True, output="plain.trace"):
        two_faults_at_one_line()
    done = command("check", "plain.trace", "--ignore", value, "--json", check=False)
    report = json.loads(done.stdout)

    assert {rule for rule in ("nan", "broadcast") if f"explain {rule})" in printed} == left
    assert {found["rule"] for found in report["findings"]} == left
    assert {found["rule"] for found in findings("ignoring.trace")} == left
    complaint = f"ignore={value} matched no finding"
    assert (complaint in printed) == (f"--{complaint}" in report["notes"]) == (len(left) == 2)


def test_an_ignored_rule_does_not_raise_and_the_others_do():
    with pytest.raises(st.CheckError, match="explain nan"):  # noqa: SIM117
        with st.simple_trace(check="raise", ignore="broadcast"):
            two_faults_at_one_line()
            torch.ones(1)
