"""NaN that passes through workers, checkpoints and shared tensors, and NaN that is only a hint."""

import copy
import json
import re

import pytest
import torch
import torch_simple_trace as st
from harness import PROGRAMS, command, findings, line_of, messages, python, python_file, sampled
from torch import nn
from torch.utils.checkpoint import checkpoint

INF = float("inf")


def origins(found):
    return [(one["at"]["op"].split(".")[0].removeprefix("aten::"), one["certain"]) for one in found]


@pytest.mark.parametrize(
    ("start", "way"),
    sampled(
        [
            ("fork", "whole"),
            ("fork", "sliced"),
            ("fork", "unbatched"),
            ("spawn", "whole"),
            ("forkserver", "whole"),
        ],
        ci=["fork", "forkserver"],
    ),
)
def test_a_nan_is_followed_from_a_worker_into_its_parent(start, way):
    script = PROGRAMS / "loader_with_a_silent_clip.py"
    done = python_file(script, start, way, trace="check,output=run.trace", warm="compiler")
    line, step = line_of("# the fault", script), 13 if way == "unbatched" else 3
    assert len(messages(done)) == 1 and "made by aten::div" in messages(done)[0]
    assert f"step {step}, forward\n  line     {script}:{line}\n" in done.stderr
    for path in ".", "run.trace":
        [found] = findings(path)
        assert (found["certain"], found["at"]["line"], found["at"]["step"]) == (True, line, step)
        assert found["at"]["pid"] != found["harm_at"]["pid"]
        assert ("\n  or  " in found["report"]) == (way == "unbatched")  # both are then all NaN


@pytest.mark.quick
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    ("block", "expected"),
    [
        (lambda w: torch.logaddexp(w, torch.tensor([0.7, 0.3, 0]).log()), []),
        (lambda w: w * torch.ones_like(w.masked_fill(w > 2, -INF)) * w, []),
        (lambda w: (w - 2).sqrt(), [("sqrt", True)]),
        (lambda w: (w - 2).sqrt().exp(), [("sqrt", True)]),
        (lambda w: (w - 1).log() * w, [("log", True)]),
    ],
)
def test_a_checkpoint_changes_no_finding(checked, block, expected, reentrant):
    def program(run):
        weight = nn.Parameter(torch.tensor([1.0, 2.5, 3.0]))
        optimizer = torch.optim.SGD([weight], lr=0.1)
        run(weight).nan_to_num(0, 0, 0).sum().backward()
        optimizer.step()

    plain = checked(lambda: program(block), "plain.trace")
    again = checked(lambda: program(lambda w: checkpoint(block, w, use_reentrant=reentrant)))
    phases = [[one["at"]["phase"] for one in found] for found in (plain, again)]
    assert origins(again) == origins(plain) and phases[0] == phases[1]
    assert bool(plain) == bool(expected)


def harmless(count=2):
    """Six values that begin with NaN, as a table with missing entries has them."""
    return (torch.arange(6.0) - count).sqrt()


def harmful(count=1):
    """Six values that end with NaN."""
    return (5.5 - count - torch.arange(6.0)).log()


def written_side_by_side(a, b):
    both = torch.zeros(6, 2)
    both[:, 0], both[:, 1] = a, b
    return both


def examined_first():
    a = harmless(1)
    known = ~a.isnan()
    return (a + harmful(1))[known]


KNOWN = torch.arange(6) >= 2


@pytest.mark.quick
@pytest.mark.parametrize(
    ("mix", "origin"),
    [
        (lambda: (harmless() + harmful())[KNOWN], "log"),
        (lambda: (harmless() + harmful())[:4], "sqrt"),
        (lambda: (harmless() * harmful()).masked_fill(~KNOWN, 0), "log"),
        (lambda: torch.where(KNOWN, harmless(), harmful().flip(0)), "log"),
        (lambda: torch.cat([harmless(1), harmful(1)])[6:], "log"),
        (lambda: torch.cat([harmless(1), harmful(1)])[:6], "sqrt"),
        (lambda: torch.stack([harmless(1), harmful(1)], 1).exp()[:, 1], "log"),
        (lambda: written_side_by_side(harmless(1), harmful(1))[:, 1], "log"),
        (lambda: written_side_by_side(harmless(1), harmful(1))[:, 0], "sqrt"),
        (lambda: (1.5 - harmless()).log()[KNOWN], "log"),
        (
            lambda: torch.arange(6.0).masked_fill(~KNOWN, torch.nan).neg().add(4.5).log()[KNOWN],
            "log",
        ),
        (lambda: ((harmless() + harmful())[:, None] @ torch.ones(1, 3))[KNOWN], "log"),
        (examined_first, "log"),
    ],
)
def test_of_two_origins_in_one_tensor_the_harmful_one_is_blamed(checked, mix, origin):
    assert origins(checked(lambda: mix().sum().item())) == [(origin, True)]


def test_when_the_counts_cannot_tell_two_origins_apart_both_are_named(checked):
    [found] = checked(lambda: (harmless(1) + harmful(1))[KNOWN].sum().item())
    assert re.search(r"\n  or +aten::sqrt at ", found["report"])


@pytest.mark.quick
def test_a_row_that_is_all_masked_names_each_mask(checked):
    def program():
        future = torch.full((3, 3), -INF).triu(1)  # first mask
        unrelated = torch.full((3, 3), -INF).softmax(0)
        scores = (torch.ones(3, 3) + future) * 2
        scores.masked_fill_(torch.tensor([True, False, False]), -INF)  # second mask
        scores.softmax(1).sum().item()
        return unrelated

    found, unused = checked(program)
    assert not unused["certain"] and "no later op used" in unused["report"]
    masks = re.findall(r"mask +\S+:(\d+)\n", found["report"])
    assert masks == [str(line_of(f"# {nth} mask", __file__)) for nth in ("first", "second")]
    assert [str(call["line"]) for call in found["related"][:2]] == masks


class Ratio(nn.Module):
    def forward(self, x):
        return x / x


class Normalising(nn.Linear):
    def forward(self, x):
        features = super().forward(x) * 0
        return features / features.norm()


def undefined():
    return torch.zeros(2) / torch.zeros(2)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (lambda: undefined().mul(100).numpy(), [("div", False)]),
        (lambda: [print(torch.ones(0).mean()) for _ in range(3)], [("mean", False)]),
        (lambda: Ratio()(torch.zeros(2)).tolist(), [("div", False)]),
        (lambda: Normalising(2, 2)(torch.zeros(2)).tolist(), [("div", True)]),
        (lambda: nn.Sequential(Ratio(), nn.Linear(2, 1))(torch.zeros(2)).item(), [("div", True)]),
        (lambda: torch.ones(2).div(0).tolist(), [("div", True)]),
        (lambda: undefined().argmax(), [("div", True)]),
        (lambda: nn.Linear(2, 1)(undefined()).item(), [("div", True)]),
        (lambda: torch.cat([undefined(), harmful()]).tolist(), [("log", True)]),
        (lambda: (undefined().tolist(), harmful().tolist()), [("log", True), ("div", False)]),
    ],
)
def test_an_undefined_metric_that_is_only_read_is_a_hint(checked, program, expected):
    assert origins(checked(program)) == expected


def test_a_loss_that_is_read_first_is_still_certain_and_reported_once(checked):
    def program():
        loss = torch.ones(0, requires_grad=True).mean()
        loss.item()
        loss.backward()

    assert origins(checked(program)) == [("mean", True)]


def test_a_hint_never_raises_and_is_not_the_origin(capfd):
    with st.simple_trace(nan="raise", output="run.trace"):
        undefined().tolist()
        torch.ones(1)
    assert "Hint: NaN was made by aten::div" in capfd.readouterr().err
    found = json.loads(command("nan", "run.trace", "--json").stdout)
    assert found["origin"] is None and found["hints"][0]["origin"]["op"] == "aten::div.Tensor"


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda weight, gaps: weight.lerp_(gaps, 0.1), [True]),
        (lambda weight, gaps: weight.fill_(torch.nan).mul_(2), [False]),
        (lambda weight, gaps: weight.masked_fill_(gaps.isnan(), -INF).add_(1), []),
    ],
)
def test_a_deliberate_nan_in_a_weight_is_never_passed_over(checked, change, expected):
    weight = nn.Parameter(torch.ones(2))
    with torch.no_grad():
        found = checked(lambda: change(weight, torch.full([2], torch.nan)))
    assert [one["certain"] for one in found] == expected


def spoil_in_place(model, factor):
    for weight in model.parameters():
        weight.mul_(factor)


def spoil_data(model, factor):
    for weight in model.parameters():
        weight.data.mul_(factor)


def replace_data(model, factor):
    for weight in model.parameters():
        weight.data = weight.data * factor


@pytest.mark.parametrize("spoil", [spoil_in_place, spoil_data, replace_data])
def test_a_frozen_copy_that_never_runs_is_a_weight_too(checked, spoil):
    average = copy.deepcopy(nn.Sequential(nn.Linear(2, 2))).requires_grad_(False)
    [found] = checked(lambda: spoil(average, torch.tensor(-1.0).sqrt()))
    assert origins([found]) == [("sqrt", True)] and found["parameters"] == ["Sequential.0.weight"]


def test_casting_a_model_is_harm_only_if_its_weights_were_loaded(checked):
    def cast(is_loaded):
        model = nn.utils.skip_init(nn.Linear, 64, 64)
        if is_loaded:
            model.load_state_dict({"weight": torch.ones(64, 64), "bias": torch.full([64], 1e6)})
        else:
            model.weight.data.untyped_storage().fill_(0xFF)  # what the memory may happen to hold
        model.half()

    assert checked(lambda: cast(False), "empty.trace") == []
    assert origins(checked(lambda: cast(True))) == [("_to_copy", True)]


def test_a_value_that_was_only_read_hides_no_later_overflow(checked):
    def program():
        torch.zeros(1).log().item()
        (torch.ones(1, requires_grad=True) * 1e3).exp().backward()

    assert origins(checked(program)) == [("log", True), ("exp", True)]


def test_a_negated_placeholder_is_no_fault_but_a_negated_masked_score_is(checked):
    assert checked(lambda: (-torch.tensor(INF)).item(), "placeholder.trace") == []
    scores = torch.ones(2)
    found = checked(lambda: (-scores.masked_fill(torch.tensor([True, False]), -INF)[0]).item())
    assert origins(found) == [("masked_fill", True)]


@pytest.mark.parametrize("start", sampled(["fork", "spawn"], ci=["fork"]))
def test_the_parents_own_nan_comes_back_through_a_worker(start):
    done = python(
        f"""
        import torch
        if __name__ == "__main__":
            unused = torch.full([5], -1.0).sqrt()
            table = torch.stack([torch.arange(8.0), torch.ones(8)], 1)
            table = (table - table.mean(0)) / table.std(0)
            for rows in torch.utils.data.DataLoader(
                table, 4, num_workers=1, multiprocessing_context="{start}"
            ):
                torch.nn.Linear(2, 1)(rows).sum().backward()
        """,
        trace="check,output=run.trace",
        warm="torch",
    )
    found, unused = findings(".")
    assert (found["at"]["line"], unused["at"]["line"], unused["certain"]) == (6, 4, False)
    assert messages(done) == [
        f"simple-trace: {one['report'].splitlines()[0]}" for one in (found, unused)
    ]


def test_a_mask_from_a_worker_has_the_workers_line():
    done = python(
        """
        import torch
        def collate(rows):
            return torch.full([2, 3], -torch.inf)
        if __name__ == "__main__":
            for mask in torch.utils.data.DataLoader([0], num_workers=1, collate_fn=collate):
                (torch.ones(2, 3) + mask).softmax(1).argmax()
        """,
        trace="check,output=run.trace",
        warm="torch",
    )
    for report in done.stderr, findings(".")[0]["report"]:
        assert re.findall(r"mask +\S+:(\d+)\n", report) == ["4"]


def test_a_backward_op_is_shown_at_its_forward_line_both_ways(capfd):
    weight = nn.Parameter(torch.zeros(1))
    with st.simple_trace(check=True, output="run.trace"):
        weight.sqrt().backward()
        torch.optim.SGD([weight]).step()
    for report in capfd.readouterr().err, findings("run.trace")[0]["report"]:
        assert f"\n  forward  {__file__}" in report and "\n  line " not in report


def test_raise_raises_again_for_a_program_that_skips_the_batch():
    weight = nn.Parameter(torch.ones(2))
    with st.simple_trace(check="raise"):
        for _ in range(7):
            with pytest.raises(st.NonFiniteError, match="aten::log"):
                (weight * 0).log().sum().backward()


def test_check_and_nan_together_report_once(capfd):
    with st.simple_trace(check=True, nan=True):
        harmful().tolist()
    assert capfd.readouterr().err.count("simple-trace: ") == 1


SCRIPT = """
    import torch
    torch.ones(2).neg().sqrt().argmax()
    torch.ones(2).mul(1e3).exp().tolist()
"""


@pytest.mark.quick
def test_the_value_that_a_report_names_drops_that_finding_alone():
    done = python(SCRIPT, trace="check,output=all.trace", warm="torch")
    [value] = re.findall(r"ignore=(\S+)", done.stderr)
    assert value == "script.py:3" and origins(findings("all.trace")) == [("sqrt", True)]
    # The overflow counted as a consequence only while the first finding stood.
    done = python(SCRIPT, trace=f"check,ignore={value},output=run.trace", warm="torch")
    assert len(messages(done)) == 1 and "aten::exp" in done.stderr
    assert origins(findings("run.trace")) == [("exp", True)]
    assert origins(findings("all.trace", "--ignore", value)) == [("exp", True)]
    for glob in "scr*.py:[34]", "script.py", "./script.py:*", " script.py : 3 ,script.py:4":
        assert findings("all.trace", f"--ignore={glob}") == []
    for glob in "cript.py:3", "script.py:33":
        assert origins(findings("all.trace", f"--ignore={glob}")) == [("sqrt", True)]
    assert (
        python(SCRIPT, trace="nan=raise,ignore=script.py:3,ignore=*:4", warm="torch").stderr == ""
    )


@pytest.mark.parametrize("value", ["a.py:", ":3", "a.py:three", "a.py:3-5"])
def test_a_bad_value_for_ignore_is_refused_with_an_example(value):
    with pytest.raises(ValueError, match=r"as in spike, train\.py:12"):
        st.enable_simple_trace(check=True, ignore=value)
