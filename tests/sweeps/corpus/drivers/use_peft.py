"""Fine-tuning: peft's LoRA, DoRA and prompt tuning, with saving, loading and merging."""

import copy
import os

os.environ["HF_HUB_OFFLINE"] = "1"

import peft
import torch
import transformers

PACKAGES = ["peft", "transformers"]


def run():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 64}
    base = transformers.Qwen2ForCausalLM(
        transformers.Qwen2Config(num_attention_heads=4, num_key_value_heads=2, **sizes)
    )
    task = {"task_type": "CAUSAL_LM"}
    methods = {
        "lora": peft.LoraConfig(r=4, lora_dropout=0.05, target_modules="all-linear", **task),
        "dora": peft.LoraConfig(r=4, use_dora=True, modules_to_save=["lm_head"], **task),
        "prompt": peft.PromptTuningConfig(num_virtual_tokens=4, **task),
    }
    tokens, results = torch.randint(64, (4, 10)), {}
    batch = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    for name, config in methods.items():
        model = peft.get_peft_model(copy.deepcopy(base), config).train()
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
        schedule = transformers.get_linear_schedule_with_warmup(optimizer, 0, 14)
        losses = []
        for _ in range(14):
            loss = model(**batch, labels=tokens).loss
            loss.backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        with torch.no_grad(), model.eval().disable_adapter():
            losses.append(model(**batch, labels=tokens).loss.item())
        model.save_pretrained(name)
        loaded = peft.PeftModel.from_pretrained(copy.deepcopy(base), name)
        if not config.is_prompt_learning:
            loaded = loaded.merge_and_unload()
        results[name] = losses, loaded.generate(**batch, max_new_tokens=4), loaded.state_dict()
    return results
