"""Where in a tensor its NaN and Inf lie."""

import math

import pytest
import torch
import torch_simple_trace as st
from harness import command, findings, python_with_late_device


def spoilt(shape, index, value=math.nan, dtype=torch.float32):
    tensor = torch.ones(shape)
    tensor[index] = value
    return tensor.to(dtype)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("tensor", "text", "box"),
    [
        (spoilt((16, 8), 11), "nan=8 in [11, :]", [[11, 11], [0, 7]]),
        (spoilt((16, 8), 11).t(), "nan=8 in [:, 11]", [[0, 7], [11, 11]]),
        (spoilt((4, 9), ([1, 2], [7, 3]), -math.inf), "-inf=2 in [1:3, 3:8]", [[1, 2], [3, 7]]),
        (spoilt((3, 2), (0, 1), dtype=torch.cfloat), "nan=1 in [0, 1]", [[0, 0], [1, 1]]),
        (spoilt(5, 4, dtype=torch.float8_e4m3fn), "nan=1 in [4]", [[4, 4]]),
        (spoilt((), ()), "nan=1", []),
    ],
    ids=str,
)
def test_text_and_json_give_the_box(traced, recorded, tensor, text, box):
    with traced(norms=True) as lines:
        tensor.clone()
    with recorded(norms=True) as calls:
        tensor.clone()
    assert lines[0].results.endswith(text)
    assert calls[0]["outputs"][0]["nonfinite_box"] == box


def test_a_finite_tensor_has_none_and_nor_has_one_without_places(recorded):
    sparse = spoilt((3, 3), (1, 2)).to_sparse()
    with recorded(norms=True) as calls:
        torch.ones(3)
        sparse.clone()
    finite, stored = (call["outputs"][0] for call in calls if call["depth"] == 0)
    assert (finite["nan"], stored["nan"]) == (0, 1)
    assert "nonfinite_box" not in finite and "nonfinite_box" not in stored


def test_each_shape_of_the_same_numbers_has_its_own_box(recorded):
    x, weight = spoilt((4, 5, 3), (2, 1, 0)), torch.ones(6, 3)
    with recorded(norms=True) as calls:
        torch.nn.functional.linear(x, weight, torch.ones(6))
    boxes = {call["op"]: call["outputs"][0].get("nonfinite_box") for call in calls}
    assert boxes["aten::addmm"] == [[11, 11], [0, 5]]
    assert boxes["aten::linear"] == [[2, 2], [1, 1], [0, 5]]


def test_live_and_recorded_reports_name_the_sample(capfd):
    x = spoilt((16, 8), 11, -1)
    with st.simple_trace(check=True, output="run.trace"):
        x.log().sum().item()
    assert "nan=8 in [11, :]" in capfd.readouterr().err
    assert "nan=8 in [11, :]" in command("nan", "run.trace", check=False).stdout
    [found] = findings("run.trace")
    assert found["at"]["outputs"][0]["nonfinite_box"] == [[11, 11], [0, 7]]


@pytest.mark.parametrize("options", ["norms=True", "norms=True, hashes=True"])
@pytest.mark.parametrize("width", [8, 100_000])
def test_on_an_accelerator_without_the_cuda_kernel(options, width):
    done = python_with_late_device(f"""
        x = torch.ones(16, {width})
        x[11, 2:5] = -1
        x = x.to("late")
        with st.simple_trace({options}, depth=1):
            x.log()
    """)
    assert "nan=3 in [11, 2:5]" in done.stdout


def test_late_statistics_lend_no_box_to_another_shape():
    python_with_late_device("""
        x, weight, bias = torch.ones(4, 5, 3), torch.ones(6, 3).to("late"), torch.ones(6).to("late")
        x[2, 1, 0] = torch.nan
        with st.simple_trace(norms=True, output="run.trace"):
            torch.nn.functional.linear(x.to("late"), weight, bias)
    """)
    results = [tensor for call in st.load("run.trace") for tensor in call["outputs"]]
    boxes = {
        (*one["shape"], str(one["nonfinite_box"])) for one in results if "nonfinite_box" in one
    }
    assert boxes == {(4, 5, 3, "[[2, 2], [1, 1], [0, 0]]"), (20, 6, "[[11, 11], [0, 5]]")}
