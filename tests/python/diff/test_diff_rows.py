"""Comparing runs that compute the same rows in other groupings."""

import pytest
import torch
from diffing import CASES, diff, record, record_kept, record_script, report, untraced
from harness import ROOT, line_of, python_with_late_device
from torch import nn
from torch.nn import functional

CLOSE = ("--rtol", "1e-3")
AGREE = "No difference beyond a relative distance of 0.001."


def place():
    """The op and module of the first difference in run b, or None if the runs agree."""
    found = diff(*CLOSE)["first_difference"]
    if found is None:
        assert report(*CLOSE).startswith(AGREE)
        return None
    return found["b"]["op"].split("::")[1], (found["b"]["module"] or "").partition(".")[2]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("case", "op", "line", "corrections"),
    [
        (
            "cached_decoding_causal_flag",
            "aten::_scaled_dot_product_flash_attention_for_cpu",
            "is_causal=True)",
            {"is_causal=True": "is_causal=past is None"},
        ),
        (
            "accumulation_with_uneven_lengths",
            "aten::nll_loss_forward",
            "some_tags.flatten())",
            {
                "some_tags.flatten())": "some_tags.flatten(), reduction='sum')",
                "loss / parts": "loss / (tags != -100).sum()",
            },
        ),
    ],
)
@pytest.mark.parametrize("corrected", [False, True])
def test_case(tmp_path, case, op, line, corrections, corrected):
    script, source = tmp_path / "case.py", (CASES / f"{case}.py").read_text()
    for old, new in corrections.items() if corrected else ():
        source = source.replace(old, new)
    script.write_text(source)
    record_script(script, rows=True)
    found = diff(*CLOSE)
    assert found["not_compared"]["no_counterpart"] > 0
    if corrected:
        assert place() is None
        return
    for side in "ab":
        call = found["first_difference"][side]
        assert (call["op"], call["phase"], call["line"]) == (op, "forward", line_of(line, script))
    assert found["first_difference"]["a"]["step"] == found["first_difference"]["b"]["step"]


def test_released_recordings_with_rows_can_still_be_compared():
    paths = [ROOT / f"tests/fixtures/version2_rows_{side}.trace" for side in "ab"]
    found = diff(*CLOSE, paths=paths)["first_difference"]
    assert (found["kind"], found["b"]["op"]) == ("rows", "aten::_softmax")


def test_without_rows_the_diff_says_to_record_with_them():
    record_script(CASES / "cached_decoding_causal_flag.py")
    assert "record both with SIMPLE_TRACE=rows" in report(*CLOSE)


def small(family, **more):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=99, intermediate_size=64, initializer_range=0.2, **sizes, **more
    )
    kind = transformers.AutoModel if family == "bert" else transformers.AutoModelForCausalLM
    return kind.from_config(config).eval()


TOKENS = torch.randint(3, 99, (3, 9), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def decode(model, tokens, shift, shifted_from=4):
    out = model(tokens[:, :4])
    logits = [out.logits]
    for at in range(4, tokens.shape[1]):
        positions = torch.tensor([[at + (shift if at >= shifted_from else 0)]] * len(tokens))
        out = model(tokens[:, [at]], past_key_values=out.past_key_values, position_ids=positions)
        logits.append(out.logits)
    return logits


@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize(("shift", "shifted_from"), [(0, 4), (1, 4), (-1, 4), (-4, 6), (20, 8)])
@pytest.mark.parametrize(
    ("family", "module"), [("llama", "model.rotary_emb"), ("gpt2", "transformer.wpe")]
)
def test_a_cached_decode_against_one_full_pass(family, module, shift, shifted_from, joined):
    model = small(family)

    @torch.no_grad()
    def program(b):
        if not b:
            return model(TOKENS[:1]).logits
        logits = decode(model, TOKENS[:1], shift, shifted_from)
        return torch.cat(logits, 1) if joined else logits

    record_kept(program, rows=True)
    found = place()
    assert (found and found[1]) == (module if shift else None)
    if shift:
        assert f"computed from the integer {shifted_from + shift}" in report(*CLOSE)


@pytest.mark.parametrize("scaling", [None, 1.0])
def test_generate_with_and_without_a_cache(scaling):
    model = small("llama")

    def program(b):
        if b and scaling:
            model.model.layers[1].self_attn.scaling = scaling
        return model.generate(TOKENS[:1], max_new_tokens=6, use_cache=b, pad_token_id=0)

    record_kept(program, rows=True)
    found = place()
    assert (found and found[1]) == (scaling and "model.layers.1.self_attn")


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (None, None),
        ("no mask", "encoder.layer.0.attention.self"),
        ("pads are averaged", ""),
        ("a pad is taken", ""),
    ],
)
def test_a_padded_batch_against_single_sentences(fault, expected):
    model, lengths = small("bert"), [8, 4, 6]
    mask = torch.arange(9) < torch.tensor(lengths)[:, None]

    @torch.no_grad()
    def embed(tokens, mask, is_padded):
        wrong = is_padded and fault
        hidden = model(tokens, None if wrong == "no mask" else mask).last_hidden_state
        if fault == "a pad is taken":
            return hidden[:, -1]
        weights = (mask | (wrong == "pads are averaged"))[..., None]
        return functional.normalize((hidden * weights).sum(1))

    def program(b):
        if not b:
            return embed(TOKENS * mask, mask, True).tolist()
        return [
            embed(TOKENS[[i], :n], mask[[i], :n], False).tolist() for i, n in enumerate(lengths)
        ]

    record(program, rows=True)
    found = place()
    assert (found and found[1]) == expected


@pytest.mark.parametrize("forgets_state", [False, True])
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_stream_against_the_whole_sequence(layer, forgets_state):
    rnn, head, signal = layer(6, 12, batch_first=True), nn.Linear(12, 3), torch.randn(2, 12, 6)

    @torch.no_grad()
    def program(b):
        if not b:
            return head(rnn(signal)[0])
        state, outputs = None, []
        for chunk in signal.split(4, 1):
            hidden, state = rnn(chunk, None if forgets_state else state)
            outputs.append(head(hidden))
        return torch.cat(outputs, 1)

    record_kept(program, rows=True)
    assert (place() is not None) == forgets_state
    if forgets_state:
        assert diff(*CLOSE)["first_difference"]["b"]["module"] == layer.__name__


@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize("overlap", [2, 0])
def test_a_stream_along_the_last_axis_is_judged_by_its_sums(overlap, joined):
    conv, signal = nn.Conv1d(2, 3, 3), functional.pad(torch.randn(1, 2, 12), (2, 0))

    @torch.no_grad()
    def program(b):
        if not b:
            return conv(signal).tanh()
        chunks = [signal[..., start + 2 - overlap : start + 6] for start in (0, 4, 8)]
        results = [conv(functional.pad(x, (2 - overlap, 0))).tanh() for x in chunks]
        return torch.cat(results, -1) if joined else results

    record_kept(program, rows=True)
    found = place()
    assert found is None if overlap == 2 else "conv" in found[0]


def accumulate(b, fault, optimizer_class):
    model = nn.Sequential(nn.Linear(6, 12), nn.LayerNorm(12), nn.GELU(), nn.Linear(12, 2))
    if fault == "batch norm":
        model[1] = nn.BatchNorm1d(12)
    optimizer = optimizer_class and optimizer_class(model.parameters(), 0.05)
    parts, logged = (4 if b else 1), torch.zeros(())
    for data in torch.randn(3 if optimizer else 1, 16, 6):
        model.zero_grad()
        for x in data.chunk(parts):
            if fault == "cleared":
                model.zero_grad()
            loss = functional.mse_loss(model(x), x[:, :2])
            (loss if fault == "not divided" else loss / parts).backward()
            logged += loss.detach()
        print(loss.item(), logged.item())
        nn.utils.clip_grad_norm_(model.parameters(), 10)
        if optimizer:
            optimizer.param_groups[0]["lr"] *= 1 + (b and fault == "rate")
            optimizer.step()
    return model, loss, logged


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW, None])
@pytest.mark.parametrize("fault", [None, "not divided", "cleared", "batch norm", "rate"])
def test_accumulated_micro_batches_against_one_batch(fault, optimizer):
    record_kept(lambda b: accumulate(b, fault, optimizer), rows=True)
    found = place()
    assert (found is None) == (fault is None or (fault == "rate" and optimizer is None))
    if fault == "not divided":
        assert found[0] == "mse_loss"
    if fault == "batch norm":
        assert found == ("native_batch_norm", "1")
    if fault == "rate" and optimizer:
        assert diff(*CLOSE)["first_difference"]["b"]["phase"] == "optimizer"


@pytest.mark.parametrize("sizes", [[4, 4, 4], [9, 3]])
def test_an_evaluation_that_averages_uneven_batches(sizes):
    model, data = nn.Linear(6, 1), torch.randn(12, 6)

    @torch.no_grad()
    def program(b):
        batches = data.split(sizes if b else 12)
        print((sum(model(x).square().mean() for x in batches) / len(batches)).item())

    record(program, rows=True)
    assert (place() is None) == (sizes == [4, 4, 4])


@pytest.mark.parametrize("order", [[0, 1, 2], [0, 2, 1], [0, 1, 1]])
def test_chunks_that_are_joined_wrongly(order):
    model, data = nn.Sequential(nn.Linear(6, 5), nn.Tanh()), torch.randn(3, 4, 6)

    @torch.no_grad()
    def program(b):
        return torch.cat([model(data[i]) for i in order]) if b else model(data.flatten(0, 1))

    record_kept(program, rows=True)
    assert (place() is None) == (order == [0, 1, 2])


@pytest.mark.parametrize(
    ("smoothing", "start"), [(0.0, AGREE), (0.3, "Incomplete: the results of aten::")]
)
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_losses_that_are_added_up_in_python(reduction, smoothing, start):
    model, data = nn.Linear(6, 4), torch.randn(12, 6) * 3
    labels = torch.tensor([0, 1, -100, -100, 2, 3, 1, -100, 0, 2, 3, 1])

    @torch.no_grad()
    def program(b):
        options = {"reduction": reduction, "label_smoothing": smoothing * b}
        for x, y in zip(data.split(5 if b else 12), labels.split(5 if b else 12), strict=True):
            logits = model(x)
            functional.cross_entropy(logits, y, **options).item()
        return logits

    record_kept(program, rows=True)
    assert report(*CLOSE).startswith(start)


@pytest.mark.parametrize("column", [0, 1])
def test_a_column_of_rows_that_agree_need_not_agree(column):
    model, data = nn.Linear(6, 4), torch.randn(10, 6)

    def program(b):
        for x in data.split(4 if b else 10):
            model(x).softmax(1)[:, column * b].tolist()

    record(program, rows=True)
    assert report(*CLOSE).startswith("Incomplete" if column else AGREE)


def test_data_that_one_run_leaves_out_is_not_taken_for_padding():
    model, data = nn.Linear(6, 4), torch.randn(10, 6)
    record_kept(
        lambda b: [model(x) for x in (data[:8].split(4) if b else data.split(1))], rows=True
    )
    assert report(*CLOSE).startswith("Incomplete: a has results for data that b left out")


@pytest.mark.parametrize("takes_a_pad", [False, True])
def test_views_that_are_printed_together(takes_a_pad):
    model, lengths = nn.Embedding(99, 8), [5, 3, 7]

    @torch.no_grad()
    def program(b):
        if b:
            hidden = model(TOKENS)
            print([hidden[i, -1 if takes_a_pad else n - 1] for i, n in enumerate(lengths)])
        else:
            print([model(TOKENS[i, :n])[-1] for i, n in enumerate(lengths)])

    record(program, rows=True)
    assert (place() is not None) == takes_a_pad


def test_a_packed_batch_whose_kernel_works_in_another_way():
    rnn, sequences = nn.GRU(6, 10, batch_first=True), [torch.randn(n, 6) for n in (5, 8, 3)]

    @torch.no_grad()
    def program(b):
        if b:
            return rnn(nn.utils.rnn.pack_sequence(sequences, False))[1][0].tanh()
        return torch.cat([rnn(x[None])[1][0].tanh() for x in sequences])

    record_kept(program, rows=True)
    assert place() is None


def test_adam_does_not_make_a_finding_of_a_gradient_that_is_rounding_error():
    def program(b):
        model = untraced(lambda: small("bert"))
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
        for _ in range(2):
            for tokens in TOKENS.chunk(3 if b else 1):
                (model(tokens).pooler_output.sum() / 3).backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.encoder.layer[0].attention.self.key.bias, model

    (a, _), (b, _) = record_kept(program, rows=True)
    assert (a - b).norm() > 0.1 * a.norm() and place() is None


def test_a_result_with_too_many_rows_gives_no_false_alarm():
    model, data = nn.Linear(4, 4), torch.randn(70_000, 4)

    @torch.no_grad()
    def program(b):
        return [model(x) for x in data.split([35_000] * 2 if b else [69_000, 1000])]

    record_kept(program, rows=True)
    found = diff(*CLOSE)
    assert found["first_difference"] is None and found["not_compared"]["too_many_rows"] == 4


@pytest.mark.parametrize(("fault", "kind"), [("weight", "weights"), ("beta", "rows")])
def test_weights_are_blamed_only_beyond_the_tolerance(fault, kind):
    data, weight, bias = torch.randn(8, 6), torch.randn(6, 5), torch.randn(5)
    other = weight * (1.5 if fault == "weight" else 1.000001)
    weight, other = nn.Parameter(weight), nn.Parameter(other)

    def program(b):
        options = {"beta": 2 if b and fault == "beta" else 1}
        return [torch.addmm(bias, x, other if b else weight, **options) for x in data.chunk(1 + b)]

    record_kept(program, rows=True)
    assert diff(*CLOSE)["first_difference"]["kind"] == kind


def test_modules_are_compared_by_their_rows():
    model = small("llama")

    @torch.no_grad()
    def program(b):
        model.model.layers[1].mlp.act_fn = nn.GELU() if b else nn.SiLU()
        return decode(model, TOKENS, 0) if b else model(TOKENS).logits

    record_kept(program, rows=True)
    rows = diff(*CLOSE, "--by", "module")["modules"]
    beyond = [row["module"] for row in rows if (row["distance"] or 0) > 1e-3]
    assert rows[0]["module"].endswith("embed_tokens") and beyond[0].endswith("1.mlp.down_proj")


@pytest.mark.parametrize("scale", [1, 1.1])
def test_rows_from_a_device_match_those_of_the_cpu(scale):
    python_with_late_device(f"""
        x = torch.randn(600, 37)
        for name, device, parts, scale in ("a", "cpu", 1, 1), ("b", "late", 3, {scale}):
            chunks = [chunk.to(device) for chunk in x.split([600] if parts == 1 else [500, 90, 10])]
            with st.simple_trace(rows=True, output=f"{{name}}.trace"):
                results = [chunk.mul(scale) for chunk in chunks]
    """)
    assert place() == (None if scale == 1 else ("mul.Tensor", ""))


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("fault", [None, "activation", "penalty"])
def test_tokens_that_agree_are_no_proof(fault, beams):
    from transformers import BartConfig, BartForConditionalGeneration

    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{part}_{key}": n for part in ("encoder", "decoder") for key, n in sizes.items()}
    config = BartConfig(vocab_size=99, d_model=16, init_std=0.1, **sizes)
    model = BartForConditionalGeneration(config).eval()

    def program(b):
        layer = model.model.decoder.layers[0]
        layer.activation_fn = nn.SiLU() if b and fault == "activation" else nn.GELU()
        options = {"length_penalty": 1.0 + (b and fault == "penalty")} if beams > 1 else {}
        return model.generate(TOKENS[:1], max_new_tokens=3, num_beams=beams, use_cache=b, **options)

    assert torch.equal(*record_kept(program, rows=True))
    expected = {
        "activation": ("silu", "model.decoder.layers.0.activation_fn"),
        "penalty": ("div.Tensor", "") if beams > 1 else None,
    }
    assert place() == expected.get(fault)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("flipped", [None, "data", "hidden"])
def test_answers_that_belong_to_other_samples(flipped, size):
    first, second, data = nn.Linear(4, 8), nn.Linear(8, 4), torch.randn(6, 4)

    def answers(x, flipped):
        hidden = first(x.flip(0) if flipped == "data" else x)
        return second(hidden.flip(0) if flipped == "hidden" else hidden).tolist()

    def program(b):
        return answers(data, flipped) if b else [answers(x, None) for x in data.split(size)]

    record(torch.no_grad()(program), rows=True)
    start = {
        None: AGREE,
        "data": "Incomplete: the runs give the same rows in another order, from aten::addmm",
        "hidden": "First difference: the op made the same rows in another order",
    }
    assert report(*CLOSE).startswith(start[flipped])


def test_an_order_that_is_restored_or_summed_up_is_no_difference():
    model, data, order = nn.Linear(4, 4), torch.randn(6, 4), torch.tensor([4, 0, 5, 2, 1, 3])

    @torch.no_grad()
    def program(b):
        y = torch.cat([model(x) for x in data[order].split(2)]) if b else model(data)
        print(y.square().mean().item())
        return y[order.argsort()] if b else y

    record_kept(program, rows=True)
    assert place() is None


def test_a_batch_that_is_decoded_step_by_step_keeps_its_order():
    model = small("llama")
    record_kept(
        torch.no_grad()(lambda b: decode(model, TOKENS, 0) if b else model(TOKENS).logits),
        rows=True,
    )
    assert place() is None


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize(
    "sizes", [[(6, 8), (8, 6), (5, 7)], [(8, 8), (6, 5), (7, 6)], [(1, 9), (1, 6)]], ids=str
)
def test_padding_that_leaks_into_images(sizes, is_masked):
    layers = nn.ModuleList([nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 1)])
    layers.extend([nn.Conv2d(8, 4, 3, padding=1), nn.Conv2d(4, 4, 1)])
    images = [torch.rand(3, *size) for size in sizes]

    def score(group):
        height, width = (max(image.shape[axis] for image in group) for axis in (1, 2))

        def joined(parts):
            pads = [(0, width - x.shape[2], 0, height - x.shape[1]) for x in parts]
            return torch.stack(list(map(functional.pad, parts, pads)))

        hidden = layers[1](layers[0](joined(group)).relu())
        if is_masked and len(group) > 1:
            hidden = hidden * joined([torch.ones_like(image[:1]) for image in group])
        maps = layers[2](hidden).tanh()
        maps = layers[3](maps)
        crops = [x[:, : i.shape[1], : i.shape[2]] for x, i in zip(maps, group, strict=True)]
        return torch.stack([crop.mean((1, 2)) for crop in crops])

    record_kept(
        torch.no_grad()(lambda b: score(images) if b else torch.cat([score([x]) for x in images])),
        rows=True,
    )
    found = diff(*CLOSE)
    assert found["incomplete"] is None
    line = found["first_difference"] and found["first_difference"]["b"]["line"]
    assert line == (None if is_masked else line_of("(hidden).tanh()", __file__))


@pytest.mark.parametrize("in_b", [False, True])
def test_an_op_that_only_one_grouping_has_is_named(in_b):
    model, data = nn.Sequential(nn.Linear(6, 8), nn.Identity(), nn.Linear(8, 2)), torch.randn(8, 6)

    def program(b):
        model[1] = nn.Tanh() if b == in_b else nn.Identity()
        return [model(x) for x in data.split(2 if b else 8)]

    record_kept(torch.no_grad()(program), rows=True)
    assert f"only {'ab'[in_b]} ran aten::tanh" in report(*CLOSE)


def test_the_tolerance_for_rows_follows_the_dtype():
    model, data = nn.Linear(6, 8).bfloat16(), torch.randn(8, 6).bfloat16()
    record_kept(lambda b: [model(x).tanh() for x in data.split(2 if b else 8)], rows=True)
    assert report().startswith("No difference beyond a relative distance of 0.05.")


@pytest.mark.parametrize(
    "ending", [torch.Tensor.tolist, lambda y: y.argmax(1).tolist(), lambda y: y]
)
@pytest.mark.parametrize("change", [lambda y: y.flip(0), lambda y: y[[1, 2, 0]], lambda y: y * 2])
def test_a_last_op_that_only_one_grouping_has_is_not_passed_over(change, ending):
    model, data = nn.Linear(4, 4), torch.randn(6, 4)

    def program(b):
        return [ending(change(model(x))) for x in data.split(3)] if b else ending(model(data))

    record_kept(torch.no_grad()(program), rows=True)
    assert not report(*CLOSE).startswith("No difference")


def test_batches_that_are_grouped_by_length_and_stored_by_index():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(999, 16), nn.LayerNorm(16), nn.Linear(16, 1))
    tokens, lengths = torch.randperm(999)[:240].view(6, 40), [38, 9, 14, 40, 12, 33]

    def program(b):
        if not b:
            scores = torch.cat([model(tokens[i, :n])[0] for i, n in enumerate(lengths)])
            return scores, scores.argsort()
        scores = torch.zeros(6)
        for group, width in ([1, 2, 4], 20), ([0, 3, 5], 40):
            scores[group] = model(tokens[group, :width])[:, 0, 0]
        return scores, scores.argsort()

    record_kept(program, rows=True)
    assert place() is None


def test_small_updates_that_agree_excuse_no_micro_batch():
    def program(b):
        model = untraced(lambda: nn.Sequential(nn.Linear(6, 8), nn.LeakyReLU(0.1), nn.Linear(8, 2)))
        optimizer = torch.optim.SGD(model.parameters(), 1e-6)
        for data in torch.randn(3, 8, 6):
            for part, x in enumerate(data.chunk(1 + b)):
                model[1].negative_slope = 0.1 + part / 2
                (model(x).square().mean() / (1 + b)).backward()
            optimizer.step()
            optimizer.zero_grad()
        return model

    record_kept(program, rows=True)
    assert place() == ("leaky_relu", "1")


def test_one_more_elementwise_op_does_not_sum_up_a_group():
    class Norm(nn.Module):
        def forward(self, x):
            return x * x.square().mean(1, keepdim=True).rsqrt() * x[0]

    class WrongNorm(nn.Module):
        def forward(self, x):
            return x * x.square().mean(1, keepdim=True).rsqrt() * 1.25 * x[0]

    WrongNorm.__name__ = WrongNorm.__qualname__ = "Norm"
    head, data, memory = nn.Linear(8, 5), torch.randn(6, 8), torch.randn(4, 8)

    def program(b):
        encoded = (WrongNorm if b else Norm)()(memory)
        tokens = [head(x).argmax(1) for x in data.split(2 if b else 6)]
        return torch.cat(tokens), head(encoded).argmax(1)

    record_kept(torch.no_grad()(program), rows=True)
    assert place() == ("mul.Tensor", "")
