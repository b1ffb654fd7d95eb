"""Code that computes the same in another way, and weights that are loaded in another way."""

import pytest
import torch
from diffing import X, diff, first, record, record_kept, report, untraced
from harness import long_limit, python_with_late_device
from torch import nn
from torch.nn import functional

CLOSE = ("--rtol", "1e-4")
GENERATOR = torch.Generator().manual_seed(0)
ANGLES, TOKENS = (
    torch.randn(12, 4, generator=GENERATOR),
    torch.randn(2, 12, 32, generator=GENERATOR),
)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(32, width, False) for width in (32, 16, 16))
        self.gate, self.up, self.down = (nn.Linear(32, 32, False) for _ in range(3))

    def forward(self, x):
        def rotate(x):
            angles = torch.cat([ANGLES, ANGLES], -1)
            return x * angles.cos() + torch.cat([-x[..., 4:], x[..., :4]], -1) * angles.sin()

        h = functional.rms_norm(x, [32], eps=1e-6)
        q, k, v = (f(h).view(2, 12, -1, 8).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = functional.scaled_dot_product_attention(rotate(q), rotate(k), v, enable_gqa=True)
        x = x + mixed.transpose(1, 2).flatten(2)
        return x + self.down(functional.silu(self.gate(x)) * self.up(x))


class Port(nn.Module):
    def __init__(self, model, fault):
        super().__init__()
        self.qkv = nn.Parameter(torch.cat([model.q.weight, model.k.weight, model.v.weight]))
        self.w1, self.w3 = (model.up, model.gate) if fault == "swap" else (model.gate, model.up)
        self.w2, self.fault = model.down, fault

    def forward(self, x):
        def rotate(x):
            left, right = x.chunk(2, -1)
            cos, sin = ANGLES.cos(), ANGLES.sin()
            return torch.cat([left * cos - right * sin, left * sin + right * cos], -1)

        h = x / (x * x).mean(-1, keepdim=True).add(1e-6).sqrt()
        q, k, v = (h @ self.qkv.T).view(2, 12, 8, 8).transpose(1, 2).split([4, 2, 2], 1)
        q, k = rotate(q), rotate(k)
        k = k.repeat(1, 2, 1, 1) if self.fault == "repeat" else k.repeat_interleave(2, 1)
        mixed = functional.scaled_dot_product_attention(q, k, v.repeat_interleave(2, 1))
        x = x + torch.cat(mixed.unbind(1), -1)
        gate = self.w1(x)
        if self.fault == "swap":
            return self.w2(functional.silu(gate) * self.w3(x)) + x
        gate = gate * (gate.tanh() if self.fault == "tanh" else gate.sigmoid())
        return self.w2(self.w3(x) * gate) + x


def record_port(fault, has_gradients=False, **options):
    def program(b):
        with torch.set_grad_enabled(has_gradients):
            model = untraced(lambda: Port(Reference(), fault) if b else Reference())
            return model(TOKENS)

    return record_kept(program, **options)


@pytest.mark.parametrize("rows", [False, True])
@pytest.mark.parametrize("has_gradients", [False, True])
@pytest.mark.parametrize("fault", [None, "repeat", "tanh"])
def test_a_port_is_blamed_where_the_runs_last_part(fault, has_gradients, rows):
    record_port(fault, has_gradients, rows=rows)
    found = diff(*CLOSE)
    assert found["incomplete"] is None and found["final_results_differ"] == bool(fault)
    assert (found["first_difference"] and found["first_difference"]["b"]["op"]) == (
        {"repeat": "aten::repeat", "tanh": "aten::mul.Tensor"}.get(fault)
    )


def test_a_port_that_swaps_two_layers_names_them():
    record_port("swap")
    said = report(*CLOSE)
    assert "Reference.gate" in said and "Port.w1" in said


def test_swapped_weights_are_named():
    def program(b):
        model = untraced(Reference)
        if b:
            model.gate.weight, model.up.weight = model.up.weight, model.gate.weight
        return model(TOKENS)

    record(program)
    found = diff(*CLOSE)["first_difference"]
    assert (found["kind"], found["parameter"]) == ("weights", "Reference.gate.weight")


def test_models_of_one_class_may_run_in_another_order():
    def program(b):
        models = [nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(2)]
        outputs = {model: model(X) for model in models[:: -1 if b else 1]}
        return outputs[models[0]] - outputs[models[1]]

    record_kept(program)
    assert report().startswith("No difference.")


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize("assign", [False, True])
def test_initialising_is_judged_by_the_weights_that_it_leaves(is_loaded, assign):
    saved = untraced(lambda: Reference().state_dict())

    def program(b):
        torch.manual_seed(b)
        model = Reference()
        loaded = {name: x for name, x in saved.items() if is_loaded or name != "up.weight"}
        model.load_state_dict(loaded, strict=False, assign=assign)
        return model, model(TOKENS)

    record_kept(program)
    found = diff()["first_difference"]
    assert (found and (found["kind"], found["parameter"])) == (
        None if is_loaded else ("weights", "Reference.up.weight")
    )


@long_limit
@pytest.mark.parametrize("changed", [None, "model.layers.1.mlp.up_proj.weight"])
def test_a_checkpoint_that_threads_load_in_two_dtypes(changed):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=99, num_hidden_layers=3, **sizes))
    model.save_pretrained("a")
    if changed:
        model.get_parameter(changed).data.mul_(30)
    model.save_pretrained("b")

    def program(b):
        loaded = LlamaForCausalLM.from_pretrained("ab"[b], dtype=["float32", "bfloat16"][b])
        return loaded, loaded(torch.arange(16)[None]).logits

    record_kept(torch.no_grad()(program))
    found = diff()
    assert found["incomplete"] is None
    assert (found["first_difference"] and found["first_difference"]["parameter"]) == (
        changed and f"LlamaForCausalLM.{changed}"
    )


def mlp(dtype, slope=0.1):
    model = untraced(
        lambda: nn.Sequential(nn.Linear(16, 64), nn.LeakyReLU(slope), nn.Linear(64, 8))
    )
    return model.to(dtype)(X.to(dtype))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("dtype", "rtol"), [(torch.float64, 1e-4), (torch.float16, 0.01), (torch.bfloat16, 0.05)]
)
def test_the_dtypes_choose_the_tolerance(dtype, rtol):
    record_kept(lambda b: mlp(dtype if b else torch.float32))
    found = diff()
    assert (found["first_difference"], found["incomplete"], found["rtol"]) == (None, None, rtol)
    assert (
        f"{str(dtype).removeprefix('torch.')} on cpu in b, so the tolerance is {rtol}" in report()
    )
    assert first("--rtol", "0") is not None and "tolerance is" not in report("--rtol", "0.1")


def test_a_chosen_tolerance_still_shows_a_fault():
    record_kept(lambda b: mlp(torch.bfloat16, 0.5) if b else mlp(torch.float32))
    assert first() == ("argument", "leaky_relu", "leaky_relu")


def test_the_coarsest_dtype_decides_however_late_it_comes():
    def program(b):
        return [mlp(dtype if b else torch.float32) for dtype in (torch.float16, torch.bfloat16)]

    record_kept(program)
    assert report().startswith("No difference beyond a relative distance of 0.05.")


def test_runs_in_the_same_dtype_are_compared_exactly():
    record_kept(lambda b: mlp(torch.bfloat16, 0.1 + b / 100))
    assert diff()["rtol"] == 0 and first()[0] == "argument"


@pytest.mark.parametrize("apart", [1e-5, 1e-3])
def test_the_devices_choose_the_tolerance_and_estimate_distances_alike(apart):
    python_with_late_device(f"""
        x = torch.randn(37, 11)
        for name, device, scale in ("a", "cpu", 1.0), ("b", "late", {1 + apart}):
            y = x.to(device)
            with st.simple_trace(hashes=True, norms=True, output=name + ".trace"):
                y.t().mul(scale)
    """)
    assert "on late in b, so the tolerance is 0.0001" in report()
    found = diff()["first_difference"]
    assert (found and found["distance"]) == (pytest.approx(apart, 0.5) if apart > 1e-4 else None)
