import pytest
from harness import PROGRAMS, find, long_limit, messages, parse, python_file, sampled


@long_limit
@pytest.mark.parametrize(
    ("model", "forward", "backward"),
    sampled(
        [
            ("distilgpt2", "aten::native_layer_norm", "aten::embedding_dense_backward"),
            ("resnet18", "aten::native_batch_norm", "aten::convolution_backward"),
        ],
        ci=["resnet18"],
    ),
)
def test_an_unedited_training_step_is_traced_and_bit_identical(model, forward, backward):
    untraced = python_file(PROGRAMS / "real_model.py", model, warm="models")
    traced = python_file(PROGRAMS / "real_model.py", model, trace="norms", warm="models")
    assert traced.stdout.splitlines()[-1] == untraced.stdout.splitlines()[-1]
    assert messages(traced) == []
    calls = parse(traced.stdout)
    assert float(find(calls, forward).statistic("norm")) > 0
    assert float(find(calls, backward).statistic("norm")) > 0
    assert not [call for call in calls if "nan=" in call.results]
