"""Fine-tuning: trl's SFT, then GRPO with a reward function that applies to only some prompts."""

import os

os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import transformers
import trl
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers

PACKAGES = ["datasets", "trl"]


def brevity(completions, **_):
    return [-len(text) / 10 for text in completions]


def correctness(completions, answer, **_):
    pairs = zip(completions, answer, strict=True)
    return [None if right is None else float(right in text.split()) for text, right in pairs]


def run():
    words = ["<pad>", "<eos>", "add", "say", *map(str, range(12))]
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>"
    )
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 16}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=2, **sizes))
    tasks = [{"prompt": f"add {n} 1", "answer": str(n + 1)} for n in range(8)]
    tasks += [{"prompt": f"say {n}", "answer": None} for n in range(8)]
    examples = Dataset.from_list(
        [{"prompt": task["prompt"], "completion": f" {task['answer'] or '0 1'}"} for task in tasks]
    )
    common = {"max_steps": 14, "learning_rate": 3e-3, "logging_steps": 4, "eval_strategy": "steps"}
    common |= {"eval_steps": 7, "report_to": "none", "use_cpu": True, "bf16": False}
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig("sft", **common),
        train_dataset=examples,
        eval_dataset=examples,
        processing_class=tokenizer,
    )
    losses = [trainer.train().training_loss]
    trainer.save_model("sft")
    trainer = trl.GRPOTrainer(
        "sft",
        [brevity, correctness],
        trl.GRPOConfig("grpo", num_generations=4, max_completion_length=4, beta=0.04, **common),
        train_dataset=Dataset.from_list(tasks),
        eval_dataset=Dataset.from_list(tasks[6:10]),
        processing_class=tokenizer,
    )
    losses.append(trainer.train().training_loss)
    rewards = [entry.get("reward") for entry in trainer.state.log_history]
    return losses, rewards, trainer.model.state_dict()
