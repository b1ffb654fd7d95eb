"""Each op's step, phase, module, label and source line."""

import copy
import os
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch_simple_trace as st
from harness import find, line_of, names, parse, python
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.quick


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.pow(3)

    @staticmethod
    def backward(ctx, grad):
        return grad.erf()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        return self.fc(x).sin()  # in the block


class Net(nn.Module):
    def __init__(self, wrap=lambda block, x: block(x)):
        super().__init__()
        self.h = nn.ModuleList([Block(), Block()])
        self.wrap = wrap

    def forward(self, x):
        for block in self.h:
            x = self.wrap(block, x)
        return nn.Tanh()(x).sum()


X = torch.ones(2, 4, requires_grad=True)


def fields(calls, op, *keys):
    return [tuple(call[key] for key in keys) for call in calls if call["op"] == op]


def steps_of(calls, op):
    return [call["step"] for call in calls if call["op"] == op]


def test_forward_and_backward_ops_carry_the_forward_place(recorded):
    model = Net()
    with recorded() as calls, torch.profiler.record_function("träning"):
        model(X).backward()
    keys = "phase", "module", "file", "line", "node", "label"
    place = __file__, line_of("# in the block", __file__)
    assert fields(calls, "aten::sin", *keys) == [
        ("forward", f"Net.h.{i}", *place, None, "träning") for i in (0, 1)
    ]
    assert fields(calls, "aten::cos", *keys) == [
        ("backward", f"Net.h.{i}", *place, "SinBackward0", "träning") for i in (1, 0)
    ]
    assert fields(calls, "aten::addmm", "module") == [("Net.h.0.fc",), ("Net.h.1.fc",)]
    assert fields(calls, "aten::tanh", "module") == [("Net",)]


def test_backward_on_another_thread_and_through_a_custom_function(recorded):
    with recorded() as calls, ThreadPoolExecutor(1) as other:
        other.submit(Cube.apply(X.exp()).sum().backward).result()
    lines = line_of("return grad.erf()", __file__), line_of("return x.pow(3)", __file__)
    assert fields(calls, "aten::erf", "node", "line", "forward_line") == [("CubeBackward", *lines)]


def test_a_gradient_hook_has_its_own_line_beside_the_forward_one(recorded):
    with recorded() as calls:
        hidden = Block()(X)
        hidden.register_hook(torch.erfc)
        hidden.register_hook(lambda grad: grad.erf())  # in the hook
        hidden.sum().backward()
    forward = line_of("# in the block", __file__)
    assert fields(calls, "aten::erfc", "module", "line") == [("Block", forward)]
    assert fields(calls, "aten::erf", "phase", "module", "line", "forward_line") == [
        ("backward", "Block", line_of("# in the hook", __file__), forward)
    ]


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_keeps_the_whole_module_path(recorded, reentrant):
    model = Net(lambda block, x: checkpoint(block, x, use_reentrant=reentrant))
    with recorded() as calls:
        model(X).backward()
    assert fields(calls, "aten::addmm", "phase", "module")[2:] == [
        ("recompute", "Net.h.1.fc"),
        ("recompute", "Net.h.0.fc"),
    ]
    assert fields(calls, "aten::cos", "phase", "module") == [
        ("backward", "Net.h.1"),
        ("backward", "Net.h.0"),
    ]


def test_a_gradient_taken_inside_a_module_is_no_recomputation(recorded):
    model = Net(lambda block, x: torch.autograd.grad(block(x).sum(), x, create_graph=True)[0])
    with recorded() as calls:
        model(X)
    assert set(fields(calls, "aten::cos", "phase")) == {("backward",)}


def test_the_caller_is_outside_installed_packages(recorded, monkeypatch):
    Path("site-packages").mkdir()
    Path("site-packages/some_library.py").write_text("def work(x):\n    return x.neg()\n")
    monkeypatch.syspath_prepend("site-packages")
    from some_library import work

    with recorded() as calls:
        work(X)  # calls the library
    assert (Path(calls[0]["file"]).name, calls[0]["line"]) == ("some_library.py", 2)
    assert calls[0]["caller_line"] == line_of("# calls the library", __file__)


def test_the_caller_is_there_in_a_constructor_a_recomputation_and_a_custom_backward(recorded):
    library = {"torch": torch, "checkpoint": checkpoint}
    source = """if True:
        class Norm:
            def __init__(self, size):
                self.weight = torch.eye(size)
        class Shy(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.neg())
            backward = staticmethod(lambda ctx, grad: grad.erf())
        def work(x):
            return checkpoint(lambda x: Shy.apply(x.sin()).sin(), x, use_reentrant=False)
    """
    exec(compile(source, "lib/site-packages/package.py", "exec"), library)
    with recorded() as calls:
        for _ in range(100):  # until Python has specialised the call
            library["Norm"](2)  # builds
        loss = library["work"](X).sum()  # works
        loss.backward()
    builds, works = (line_of(f"# {mark}", __file__) for mark in ("builds", "works"))
    assert set(fields(calls, "aten::eye", "line", "caller_line")) == {(4, builds)}
    assert fields(calls, "aten::neg", "phase", "caller_line") == [
        ("forward", works),
        ("recompute", works),
    ]
    assert fields(calls, "aten::erf", "line", "caller_line") == [(7, works)]


def test_a_new_module_at_an_old_address_gets_its_own_name(recorded):
    with recorded() as calls:
        for kind in [nn.ReLU, nn.Tanh] * 5:
            kind()(X)
    assert [call["module"] for call in calls if call["depth"] == 0] == ["ReLU", "Tanh"] * 5


def test_a_module_that_its_caller_does_not_own_is_marked(recorded):
    outsider = Block()
    with recorded() as calls:
        Net(lambda block, x: outsider(x))(X)
    assert fields(calls, "aten::addmm", "module") == [("Net.<Block>.fc",)] * 2


def test_the_line_is_not_that_of_a_mode_which_passes_the_call_on(recorded):
    class PassingOn(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return function(*args, **(kwargs or {}))

    with recorded() as calls, PassingOn():
        X.erf()  # under a mode
    assert fields(calls, "aten::erf", "line") == [(line_of("# under a mode", __file__),)]


def in_place(weights, gradients):
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.mul_(0.99).sub_(0.1 * gradient)


def new_data(weights, gradients):
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.data = weight.data - 0.1 * gradient


def rebound(weights, gradients):
    weights[:] = [(w - 0.1 * g).requires_grad_() for w, g in zip(weights, gradients, strict=True)]


@torch.enable_grad()
def detached(weights, gradients):
    for index, gradient in enumerate(gradients):
        weights[index] = (weights[index] - 0.1 * gradient).detach().requires_grad_()


@pytest.mark.parametrize("accumulates", [False, True])
@pytest.mark.parametrize(
    ("update", "steps"),
    [
        (in_place, [0, 1, 2]),
        (lambda weights, gradients: in_place([w.data for w in weights], gradients), [0, 1, 2]),
        (new_data, [0, 1, 2]),
        (rebound, [0, 1, 2]),
        (detached, [0, 1, 2]),
        (torch._foreach_sub_, [0, 1, 2]),
        (lambda weights, gradients: torch._foreach_norm(gradients), [0, 0, 0]),
    ],
)
def test_a_loop_that_updates_its_weights_by_hand_has_steps(recorded, update, steps, accumulates):
    unrelated = torch.optim.SGD(Block().parameters())
    weights = [torch.ones(2, requires_grad=True) for _ in range(2)]
    with recorded() as calls:
        for _ in range(3):
            batch = torch.randn(2)
            for _ in range(2 * accumulates):
                (batch * weights[0] + weights[1]).sum().backward()
            gradients = torch.autograd.grad((batch * weights[0] + weights[1]).sum(), weights)
            with torch.no_grad():
                update(weights, gradients)
    assert steps_of(calls, "aten::randn") == steps and not unrelated.state


def test_an_attack_on_the_input_is_no_step_beside_an_optimizer(recorded):
    model = Block()
    optimizer = torch.optim.SGD(model.parameters())
    with recorded() as calls:
        for _ in range(2):
            x = torch.ones(4, requires_grad=True)
            for _ in range(3):
                x.data += torch.autograd.grad(model(x).sum(), x)[0].sign()
            model(x).sum().backward()
            optimizer.step()
    assert steps_of(calls, "aten::sign") == [0, 0, 0, 1, 1, 1]


def test_only_the_first_optimizer_ends_steps(recorded):
    model = Net()
    optimizers = [torch.optim.SGD(block.parameters(), lr=0.1) for block in model.h]
    with recorded() as calls:
        for _ in range(3):
            model(X).backward()
            for optimizer in optimizers:
                optimizer.step()
            with torch.no_grad():
                model.h[0].fc(X)
    assert steps_of(calls, "aten::tanh") == [0, 1, 2]
    assert {call["op"] for call in calls if call["phase"] == "optimizer"} >= {"aten::add_.Tensor"}


def test_a_closure_is_not_the_optimizers_work(recorded):
    model = Net()

    def closure():
        loss = model(X).cosh()
        loss.backward()
        return loss

    with recorded() as calls:
        torch.optim.LBFGS(model.parameters(), max_iter=2).step(closure)
    assert set(fields(calls, "aten::cosh", "phase", "step")) == {("forward", 0)}


def test_a_step_that_the_scaler_skips_counts(recorded):
    model = Net()
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1), torch.amp.GradScaler("cpu")
    with recorded() as calls:
        for factor in 1, float("inf"), float("inf"), 1, 1:
            optimizer.zero_grad()
            scaler.scale(model(X) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
    assert steps_of(calls, "aten::tanh") == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_an_optimizer_each_outermost_call_is_a_step(recorded, mode):
    model = Net()
    with recorded() as calls:
        model(X)
        with mode():
            for _ in range(3):
                model(X)
    assert steps_of(calls, "aten::tanh") == [0, 0, 1, 2]


def train_after_evaluating(model, optimizer, teacher=None):
    with torch.no_grad():
        for _ in range(4):
            model(X)
    for _ in range(3):
        with torch.no_grad():
            teacher and teacher(X)
        for _ in range(2):
            model(X).cosh().backward()
        optimizer.step()


def test_passes_before_training_belong_to_step_0(recorded, traced):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with recorded() as calls:
        train_after_evaluating(model, optimizer, teacher=Block())
    assert steps_of(calls, "aten::tanh") == [0] * 4 + [0, 0, 1, 1, 2, 2]
    with traced(where=True, op="tanh") as calls:
        train_after_evaluating(model, optimizer)
    live = [0, 1, 2, 3, 4, 0, 1, 1, 2, 2]
    assert [call.arguments.split()[0] for call in calls] == [f"step={step}" for step in live]


def test_a_range_of_steps_is_found_although_evaluation_has_passed_it(recorded):
    model = Net()
    with recorded(steps="0-1") as calls:
        train_after_evaluating(model, torch.optim.SGD(model.parameters(), lr=0.1))
    assert steps_of(calls, "aten::sinh") == [0, 0, 1, 1]


def test_a_live_report_counts_from_the_start_of_training(capfd):
    model = nn.Linear(4, 1)
    with st.simple_trace(nan=True):
        with torch.no_grad():
            for _ in range(4):
                model(X)
        (model(X) * 0).log().sum().backward()
    assert set(re.findall(r"step \d+", capfd.readouterr().err)) == {"step 0"}


@pytest.mark.parametrize("style", ["one group", "one group filled"])
def test_an_optimizer_that_steps_once_for_each_group_makes_one_step(recorded, style):
    model = Net()
    groups = [{"params": [weight]} for weight in model.parameters()]
    optimizer = torch.optim.SGD(groups, lr=0.1)
    groups = optimizer.param_groups
    with recorded() as calls:
        for _ in range(3):
            model(X).backward()
            for group in groups:
                emptied = [group if other is group else other | {"params": []} for other in groups]
                optimizer.param_groups = [group] if style == "one group" else emptied
                optimizer.step()
        optimizer.param_groups = groups
        for _ in range(2):  # with no new gradients, but over the same parameters
            optimizer.step()
    assert steps_of(calls, "aten::tanh") == [0, 1, 2]
    updates = [
        c["step"] for c in calls if c["phase"] == "optimizer" and c["op"] == "aten::add_.Tensor"
    ]
    assert updates == sorted([0, 1, 2, 3, 4] * 4)


def test_a_step_set_by_hand_stays():
    done = python(
        """
        import torch, torch_simple_trace as st
        st.step(40)
        with torch.no_grad():
            for _ in range(2):
                torch.nn.Tanh()(torch.empty(1))
        st.step(7)
        torch.empty(1)
        """,
        trace="where",
        warm="torch",
    )
    assert [call.arguments.split()[0] for call in parse(done.stdout)] == ["step=40"] * 4 + [
        "step=7"
    ]


def test_text_can_be_chosen_by_step_module_and_phase(traced):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with traced(where=True, steps="1-2", module="h.1", phase="back*") as calls:
        for _ in range(4):
            model(X).backward()
            optimizer.step()
    assert {tuple(call.arguments.split()[:3]) for call in calls} == {
        (f"step={step}", "phase=backward", f"module=Net.h.1{inner}")
        for step in (1, 2)
        for inner in ("", ".fc")
    }


def test_a_signal_switches_tracing_on_and_off(traced):
    with traced(signal="usr2") as calls:
        for op in torch.sin, torch.cos, torch.tan, torch.exp:
            assert st.using_simple_trace() == (op in (torch.cos, torch.exp))
            op(X)
            os.kill(os.getpid(), signal.SIGUSR2)
    assert names(calls) == ["aten::cos", "aten::exp"]


def test_the_model_and_its_fast_path_are_left_alone(traced):
    model = nn.TransformerEncoderLayer(4, 2, batch_first=True).eval()
    before, references = copy.copy(vars(model)), sys.getrefcount(model)
    with traced(where=True) as calls, torch.no_grad():
        model(X[None])
    fused = find(calls, "aten::_transformer_encoder_layer_fwd")
    assert "module=TransformerEncoderLayer " in fused.arguments
    assert vars(model) == before and sys.getrefcount(model) == references


def test_compiled_code_is_not_compiled_again(recorded):
    from torch._dynamo.testing import CompileCounter

    counter = CompileCounter()
    compiled = torch.compile(Block(), backend=counter, fullgraph=True)
    with torch.no_grad():
        compiled(X)
        with recorded() as calls:
            compiled(X)
            compiled(X)
    assert counter.frame_count == 1
    assert fields(calls, "aten::sin", "step", "file") == [(0, __file__), (1, __file__)]


@pytest.mark.parametrize("scaled", [False, True])
def test_steps_outside_the_range_are_counted_but_not_intercepted(recorded, scaled):
    weight = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    scaler = torch.amp.GradScaler("cpu", enabled=scaled)
    key = torch._C._dispatch_key_parse(st._native.dispatch_key_name())
    intercepted = []
    with recorded(steps="3-4") as calls:
        for step in range(7):
            optimizer.zero_grad()
            loss = weight.tanh().sum() * (torch.inf if step == 1 and scaled else 1)
            intercepted.append(torch._C._dispatch_tls_is_dispatch_key_included(key))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert steps_of(calls, "aten::tanh") == [3, 4]
    assert intercepted == [True, scaled, scaled, True, True, False, False]


def test_a_step_set_by_hand_wakes_the_tracer_and_a_rank_left_out_rests():
    done = python(
        """
        import threading, torch, torch_simple_trace as st

        with st.simple_trace(rank=1):
            key = torch._C._dispatch_key_parse(st._native.dispatch_key_name())
            assert not torch._C._dispatch_tls_is_dispatch_key_included(key)
        with st.simple_trace(steps=2, depth=1, shapes=True):
            for step in 0, 2, 5, 2:
                st.step(step)
                thread = threading.Thread(target=torch.empty, args=[step])
                thread.start()
                thread.join()
    """,
        warm="torch",
    )
    assert done.stdout.count("Call into") == done.stdout.count("size=[2]") == 2


def test_functions_of_torch_keep_their_labels_when_a_program_has_wrapped_them():
    program = """
        import functools, torch
        torch.load = functools.partial(torch.load, weights_only=False)
        import torch_simple_trace as st

        layer = torch.nn.Linear(2, 2)
        torch.save(layer.state_dict(), "layer.pt")
        with st.simple_trace(where=True):
            layer.load_state_dict(torch.load("layer.pt"))
            torch.nn.utils.clip_grad_norm_(layer.parameters(), 1)
    """
    labels = set(re.findall(r" label=(\S+) at=\S*script.py", python(program).stdout))
    assert labels == {"torch.load", "Module.load_state_dict", "nn.utils.clip_grad"}
