"""The rules that the analyses share about what an op reads and writes."""

import json
import re
from pathlib import Path

import pytest
import torch
import torch_simple_trace as st
from harness import command

pytestmark = pytest.mark.quick


def diff_of_fused_steps(parameters_of):
    for name in "ab":
        parameters = parameters_of(name == "b")
        optimizer = torch.optim.SGD(parameters, lr=0.1, fused=True)
        with st.simple_trace(norms=True, hashes=True, output=f"{name}.trace"):
            optimizer.step()
    done = command("diff", "a.trace", "b.trace", "--json", check=False)
    return json.loads(done.stdout)["first_difference"]


def parameter(value, gradient):
    made = torch.full((4,), value, requires_grad=True)
    made.grad = torch.full((4,), gradient)
    return made


def test_the_diff_compares_a_fused_optimizer_parameter_by_parameter():
    def reordered(in_b):
        return [parameter(1.0, 2.0), parameter(3.0, 4.0)][:: -1 if in_b else 1]

    assert diff_of_fused_steps(reordered) is None
    found = diff_of_fused_steps(lambda in_b: [parameter(1.0, 2.0), parameter(3.0, 4.0 + in_b)])
    assert found["explanation"] == "different input data, in the argument 'grads'"


def test_the_page_plots_complex_activations():
    model = torch.nn.Linear(2, 2, dtype=torch.complex64)
    with st.simple_trace(norms=True, output="run.trace"):
        result = model(torch.ones(2, dtype=torch.complex64))
    command("report", "run.trace", "-o", "page.html")
    data = json.loads(re.search(r'id="data">(.*)</script>', Path("page.html").read_text())[1])
    [row] = data["runs"][0]["plots"]["activations"]["rows"]
    assert row == {"name": "Linear", "values": [pytest.approx(result.norm().item())]}
