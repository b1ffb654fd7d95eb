"""Turning the tracer on and off, from Python and from the environment."""

import re
from pathlib import Path

import pytest
import torch
import torch_simple_trace as st
from harness import CPP_BUILD, ROOT, messages, names, parse, python, python_file, run

UNEDITED = "import torch; torch.ones(2); print('finished')"


def top_level(path):
    return names(parse(Path(path).read_text(), filtered=True), depth=0)


@pytest.mark.quick
def test_switching_twice_is_harmless_and_indexes_go_on():
    for _ in range(2):
        st.enable_simple_trace(output="t.txt")
        st.enable_simple_trace(output=Path("t.txt"))
        assert st.using_simple_trace()
        torch.ones(1)
        st.disable_simple_trace()
        st.disable_simple_trace()
        assert not st.using_simple_trace()
        torch.zeros(1)
    assert names(parse(Path("t.txt").read_text()), depth=0) == ["aten::ones"] * 2


@pytest.mark.quick
def test_an_inner_block_replaces_the_options_until_it_raises():
    with st.simple_trace(output="outer.txt", norms=True):
        with pytest.raises(ZeroDivisionError), st.simple_trace(output="inner.txt"):
            torch.ones(1)
            raise ZeroDivisionError
        torch.zeros(1)
    assert not st.using_simple_trace()
    assert (top_level("inner.txt"), top_level("outer.txt")) == (["aten::ones"], ["aten::zeros"])
    assert "norm=" not in Path("inner.txt").read_text()


@pytest.mark.quick
def test_decorators_nest_and_recurse():
    @st.no_trace()
    def quiet():
        torch.zeros(1)

    @st.simple_trace(output="t.txt")
    def loud(times):
        if times > 1:
            loud(times - 1)
        quiet()
        torch.ones(1)

    loud(2)
    assert top_level("t.txt") == ["aten::ones"] * 2
    assert not st.using_simple_trace()


@pytest.mark.quick
def test_nothing_is_left_behind_by_a_disable():
    before = torch._C._dispatch_tls_local_include_set()
    with st.simple_trace(output="t.txt"):
        assert torch._C._dispatch_tls_local_include_set() != before
    assert torch._C._dispatch_tls_local_include_set() == before


@pytest.mark.quick
@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"norm": True}, "did you mean 'norms'"),
        ({"depth": "deep"}, "whole number"),
        ({"depth": True}, "whole number"),
        ({"shapes": 2}, "use 1 or 0"),
        ({"output": "/dev/null/folder/run.txt"}, "Not a directory"),
        ({"output": "."}, "is a folder"),
        ({"output": "trace.json"}, "simple-trace export"),
        ({"output": "run.trace", "depth": 1}, "simple-trace show --depth"),
        ({"keep": "1MB"}, "output=run.trace"),
        ({"output": "run.trace", "keep": "1KB"}, "from 64KB up"),
        ({"steps": "5-3"}, "a range"),
        ({"phase": "backwards"}, "did you mean 'backward'"),
        ({"signal": "KILL"}, "USR1 or USR2"),
    ],
)
def test_bad_options_raise_and_change_nothing(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        st.enable_simple_trace(**options)
    assert not st.using_simple_trace()


@pytest.mark.quick
def test_the_environment_traces_an_unedited_script():
    done = python(UNEDITED, trace=" Norms , DEPTH=1 ")
    assert [call.results for call in parse(done.stdout, filtered=True)] == [
        "f32[2]@cpu norm=1.4142 min=1 max=1 mean=1"
    ]
    assert done.stderr == ""


def test_the_package_may_be_imported_before_torch():
    done = python("import torch_simple_trace as st; assert st.using_simple_trace()", trace="on")
    assert done.stderr == ""


def test_an_untraced_program_loads_nothing():
    python("import sys, torch; assert 'torch_simple_trace' not in sys.modules")


@pytest.mark.parametrize(
    ("value", "message"),
    [("nroms", "did you mean 'norms'"), ("output=/dev/null/t.txt", "Not a directory")],
)
def test_a_bad_environment_ends_the_program_with_one_message(value, message):
    done = python(UNEDITED, trace=value, check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert len(done.stderr.splitlines()) == 1 and message in done.stderr


def test_a_missing_output_folder_is_made():
    with st.simple_trace(output="new/folder/run.trace"):
        torch.ones(1)
    assert list(st.load("new/folder"))


def test_help_lists_the_documented_options():
    done = python(UNEDITED, trace="help", warm="torch")
    listed = re.findall(r"^  (\w+)", done.stderr, re.MULTILINE)
    table = (ROOT / "docs" / "options.md").read_text().split("\n## ")[0]
    assert listed == re.findall(r"^\| `(\w+)", table, re.MULTILINE)
    assert done.stdout == "finished\n"


def test_the_ipex_names_and_columns():
    done = python(
        """
        import torch
        assert torch.xpu.using_simple_trace()
        torch.xpu.disable_simple_trace()
        with torch.xpu.simple_trace(format="ipex"):
            torch.ones(1)
        """,
        env={"IPEX_SIMPLE_TRACE": "1"},
        warm="torch",
    )
    first, nested = done.stdout.splitlines()[:2]
    assert re.match(r"\[[ \d.]{13,}\]  Call  into  OP: aten::ones -> ", first)
    assert re.match(r"\[[ \d.]{13,}\]    Call  into  OP: aten::empty", nested)


def test_a_key_held_by_another_library_is_left_alone():
    done = python(
        """
        import torch, torch_simple_trace as st
        library = torch.library.Library("_", "IMPL")
        library.fallback(torch.library.fallthrough_kernel, "TESTING_ONLY_GenericMode")
        st.enable_simple_trace()
        torch.ones(1)
        print(st.using_simple_trace())
    """,
        warm="torch",
    )
    assert done.stdout == "False\n"
    assert len(messages(done)) == 1 and "another library holds" in done.stderr


@pytest.mark.quick
def test_a_cpp_program_obeys_the_environment_without_calling_anything():
    program = CPP_BUILD / "tests/cpp/unaware_program"
    assert names(parse(run(program, trace="1").stdout), depth=0) == ["aten::ones", "aten::neg"]
    assert run(program, trace="0").stdout == ""
    refused = run(program, trace="dept=1", check=False)
    assert refused.returncode == 2 and messages(refused) == refused.stderr.splitlines()
    assert "did you mean 'depth'" in refused.stderr


@pytest.mark.quick
def test_the_cpp_example_keeps_order_with_its_own_output():
    first, call, step_out, last = run(CPP_BUILD / "examples/cpp/guard_example").stdout.splitlines()
    assert (first, last) == ("traced:", "sum 64")
    assert parse(f"{call}\n{step_out}")[0].statistic("norm") == "16"


def test_the_python_example_runs():
    done = python_file(ROOT / "examples/train_step.py", trace="norms", warm="compiler")
    assert "aten::embedding_dense_backward" in names(parse(done.stdout))


def test_a_non_finite_error_is_one_kind_of_check_error():
    with pytest.raises(st.CheckError) as raised, st.simple_trace(check="raise"):
        torch.nn.functional.mse_loss(torch.ones(4, 1, requires_grad=True), torch.ones(4))
    assert not isinstance(raised.value, st.NonFiniteError) and raised.value.origin is None
    assert issubclass(st.NonFiniteError, st.CheckError)
