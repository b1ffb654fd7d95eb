"""The tree of a real architecture fits on a few screens."""

import torch
import torch_simple_trace as st
import transformers
from harness import command


def tree_of_llama(layers):
    with st.simple_trace(output=f"{layers}.trace"):
        config = transformers.LlamaConfig(
            vocab_size=99,
            hidden_size=16,
            intermediate_size=24,
            num_hidden_layers=layers,
            num_attention_heads=4,
            num_key_value_heads=2,
        )
        model = transformers.LlamaForCausalLM(config)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(5):
            tokens = torch.randint(99, (2, 8))
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return command("show", f"{layers}.trace", "--format", "tree").stdout.splitlines()


def test_five_steps_of_a_llama_fit_in_500_lines_however_deep_it_is():
    shallow, deep = tree_of_llama(8), tree_of_llama(32)
    assert len(deep) <= min(500, len(shallow) + 10) and max(map(len, deep)) <= 160
    assert sum("(32 in all): layers." in line for line in deep) == 2
