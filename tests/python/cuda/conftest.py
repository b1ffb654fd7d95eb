import pytest
import torch
from gpu import SIMULATED, counted


@pytest.fixture(autouse=True)
def a_gpu_whose_rules_are_kept():
    assert torch.cuda.is_available(), "run these through tools/test_cuda.sh"
    if not SIMULATED:
        yield
        return
    with counted() as counts:
        yield
    assert counts["violations"] == 0
