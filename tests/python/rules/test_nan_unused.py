"""A NaN that no op uses is a hint, and `nan=any` does not wait for harm."""

import math

import pytest
import torch
import torch_simple_trace as st
from harness import findings


def bad():
    return torch.full((2, 3), -1.0).sqrt()


def fills_a_batch():
    batch = torch.zeros(4, 3)
    batch[:2] = bad()
    batch[2:] = 1
    return batch[2:].sum()


def repairs_a_part():
    result = torch.tensor([-1.0, 4]).sqrt()
    result[0] = 0


PROGRAMS = {
    "dropped": (bad, True),
    "only viewed": (lambda: bad().t()[0].shape, True),
    "in a part of a buffer": (fills_a_batch, True),
    "in a list": (lambda: torch._foreach_sqrt([torch.ones(2), -torch.ones(2)]), True),
    "repaired": (lambda: bad().nan_to_num(), False),
    "repaired in place": (repairs_a_part, False),
    "masked": (lambda: bad().where(torch.tensor(False), 0), False),
    "tested": (lambda: [(x := bad()).isnan().any(), x * 2], False),
    "deliberate": (lambda: torch.full((2,), math.nan) * 2, False),
    "infinite": (lambda: torch.ones(2) / 0, False),
}


@pytest.mark.quick
@pytest.mark.parametrize("name", PROGRAMS)
def test_an_unused_nan_is_a_hint_live_and_in_a_recording(name, capfd):
    program, is_hinted = PROGRAMS[name]
    with st.simple_trace(check="raise", output="run.trace"):
        program()
    found = findings("run.trace")
    assert [(one["certain"], "sqrt" in one["at"]["op"]) for one in found] == [
        (False, True)
    ] * is_hinted
    assert capfd.readouterr().err.count("Hint: NaN was made by") == is_hinted


def test_uninitialised_memory_that_is_only_cast_is_no_hint(capfd):
    torch.use_deterministic_algorithms(True)  # which fills new memory with NaN
    try:
        with st.simple_trace(nan=True):
            torch.empty(64).half().zero_()
    finally:
        torch.use_deterministic_algorithms(False)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("options", [{"nan": "raise_any"}, {"nan": "any", "check": "raise"}])
def test_raise_any_raises_at_each_origin_but_not_at_a_mask(options):
    with st.simple_trace(**options):
        torch.ones(2).masked_fill(torch.tensor([True, False]), -math.inf).softmax(0)
        for _ in range(2):
            with pytest.raises(st.NonFiniteError, match="Inf was made by aten::exp"):
                torch.full((2,), 1000.0).exp()


def test_the_same_finding_is_printed_for_five_requests_and_raised_for_all(capfd):
    raised = 0
    for mode in "any", "raise_any":
        for _ in range(8):
            try:
                with st.simple_trace(nan=mode, this_thread=True):
                    torch.full((2,), -1.0).log()
            except st.NonFiniteError:
                raised += 1
    assert (capfd.readouterr().err.count("NaN was made by aten::log"), raised) == (5, 8)
