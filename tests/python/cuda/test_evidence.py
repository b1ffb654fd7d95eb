"""Boxes and dumps on a GPU."""

import math
import random

import torch
import torch_simple_trace as st
from dumps import dumps, load, replay
from gpu import SIMULATED, counted, holding, only_simulated, script, work_waits_to_be_asked_for


def test_the_kernel_finds_the_cpus_boxes():
    random.seed(0)
    tensors = []
    for shape in [(16, 8), (300, 7, 41), (3, 70_001), (2,) * 8]:
        for dtype in torch.float32, torch.bfloat16, torch.float64:
            tensor = torch.ones(shape, dtype=dtype)
            for _ in range(random.randint(1, 3)):
                tensor[tuple(map(random.randrange, shape))] = random.choice([math.nan, -math.inf])
            tensors.append(tensor)

    def boxes(device):
        with st.simple_trace(norms=True, output=f"{device}.trace"):
            for tensor in tensors:
                torch.empty_like(tensor.transpose(0, -1), device=device).copy_(
                    tensor.transpose(0, -1)
                )
        calls = [call for call in st.load(f"{device}.trace") if call["op"] == "aten::copy_"]
        return [call["outputs"][0]["nonfinite_box"] for call in calls if call["depth"] == 0]

    assert boxes("cuda") == boxes("cpu")


def test_the_arguments_are_saved_as_they_were_although_the_statistics_come_later():
    done = script(
        """
        import math

        class Root(torch.nn.Module):
            def forward(self, x):
                return torch.sqrt(x, out=gpu.holding(torch.tensor([2, math.nan, 3])))

        ones = torch.ones(3).cuda()
        if gpu.SIMULATED:
            gpu.cuda.simulated_gpu_set_delay(200_000)
        with st.simple_trace(dump="dumps"):
            x = torch.tensor([4.0, -1.0, 9.0]).cuda()
            root = Root()(x)
            x.copy_(ones)
            root[1].item()
    """,
        warm="torch",
    )
    [dump] = dumps()
    assert "nan=1 in [1]" in done.stderr
    assert (
        load(dump)["self"].tolist()
        == load(dump, "model_inputs.pt")["args"][0].tolist()
        == [4, -1, 9]
    )
    # Importing the compiler can start CUDA, which a forked process may then not use.
    replay(dump, *(["cpu"] if SIMULATED else []), warm="torch")


@only_simulated
def test_what_is_held_stays_within_the_budget():
    def peak(**options):
        x = torch.empty(32 << 20, dtype=torch.uint8, device="cuda")
        torch.cuda.reset_peak_memory_stats()
        with st.simple_trace(**options), work_waits_to_be_asked_for():
            for _ in range(24):
                x = torch.empty_like(x)
                x[:4].neg()
        return torch.cuda.max_memory_allocated() >> 20

    assert 256 < peak(dump="dumps") - peak(nan=True) <= 512


@only_simulated
def test_a_training_step_waits_at_most_twice():
    model = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    x = holding(torch.ones(4, 8, 32))
    with st.simple_trace(dump="dumps"):
        for _ in range(3):
            with work_waits_to_be_asked_for(), counted() as counts:
                model(x).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
    assert counts["waits"] <= 2 and counts["violations"] == 0


def test_a_stop_in_the_backward_pass_is_in_the_frame_that_started_it():
    done = script(
        """
        import sys

        def train():
            x = torch.ones(2).cuda().requires_grad_()
            with st.simple_trace(stop="pt_autograd_0:0"):
                x.neg().backward(x.detach())

        def look():
            print(sys._getframe(1).f_code.co_name, *sys._getframe(1).f_locals)

        sys.breakpointhook = look
        train()
    """,
        warm="torch",
    )
    assert done.stdout == "train x\n" and "backward, in NegBackward0" in done.stderr


def test_a_capture_and_a_device_error_are_left_alone():
    done = script(
        """
        x, graph = torch.ones(4).cuda(), torch.cuda.CUDAGraph()
        model = torch.nn.Dropout(inplace=True)
        with st.simple_trace(dump="dumps"):
            with torch.cuda.graph(graph):
                model(x).mul_(2)
            graph.replay()
            gpu.index_out_of_range(x).sum().item()
    """,
        check=False,
        warm="torch",
    )
    assert "device-side assert" in done.stderr and "run again with at=" in done.stderr
