"""Language: a Llama in transformers' Trainer, then generation by sampling and by beam search."""

import os

os.environ["HF_HUB_OFFLINE"] = "1"

import torch
import transformers
from tokenizers import Tokenizer, models

PACKAGES = ["accelerate", "transformers"]


def accuracy(evaluation):
    predicted, labels = evaluation.predictions[:, :-1].argmax(-1), evaluation.label_ids[:, 1:]
    return {"accuracy": (predicted == labels)[labels != -100].mean()}


def run():
    vocabulary = {word: n for n, word in enumerate(["<pad>", "<eos>", *map(str, range(62))])}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.WordLevel(vocabulary)),
        pad_token="<pad>",
        eos_token="<eos>",
    )
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        vocab_size=64, num_attention_heads=4, num_key_value_heads=2, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    texts = [{"input_ids": [*range(2 + n, 8 + n + n % 5), 1]} for n in range(40)]
    arguments = transformers.TrainingArguments(
        "output",
        max_steps=26,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        learning_rate=3e-3,
        warmup_steps=3,
        logging_steps=5,
        eval_strategy="steps",
        save_steps=10,
        load_best_model_at_end=True,
        report_to="none",
        use_cpu=True,
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        texts[:32],
        texts[32:],
        processing_class=tokenizer,
        compute_metrics=accuracy,
    )
    results = [trainer.train().training_loss, trainer.evaluate()["eval_loss"]]
    prompts = tokenizer.pad({"input_ids": [[4, 5, 6], [9]]}, padding_side="left")
    prompts = {name: torch.tensor(value) for name, value in prompts.items()}
    common = {"max_new_tokens": 8, "return_dict_in_generate": True, "output_scores": True}
    for options in (
        {"do_sample": True, "top_k": 10, "top_p": 0.9, "repetition_penalty": 1.2},
        {"num_beams": 3, "no_repeat_ngram_size": 2, "min_new_tokens": 3},
        {"num_beams": 2, "do_sample": True, "temperature": 0.7},
    ):
        output = model.eval().generate(**prompts, **common, **options)
        beams = output.get("beam_indices")
        scores = model.compute_transition_scores(output.sequences, output.scores, beams, True)
        results += [tokenizer.batch_decode(output.sequences), scores.tolist()]
    return results, model.state_dict()
