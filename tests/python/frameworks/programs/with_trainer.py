"""Tunes distilgpt2 with LoRA under transformers.Trainer, which accumulates and evaluates."""

import peft
import torch
import transformers
from planting import LEAN, LONG, Planted

torch.multiprocessing.set_start_method("fork")
torch.manual_seed(0)
model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
model.resize_token_embeddings(1000)  # bfloat16 is very slow on some CPUs
planted = model.transformer.h[3].mlp.act = Planted()
planted.step = lambda: trainer.state.global_step if planted.training else None
lora = peft.LoraConfig(task_type="CAUSAL_LM", r=4, fan_in_fan_out=True)
tokens = torch.randint(1, 1000, (16, 8))
masks = torch.arange(8) < torch.randint(4, 9, (16, 1))
examples = [
    {"input_ids": row, "attention_mask": mask.long(), "labels": row.masked_fill(~mask, -100)}
    for row, mask in zip(tokens, masks, strict=True)
]
arguments = transformers.TrainingArguments(
    output_dir="checkpoints",
    use_cpu=True,
    max_steps=24 if LONG else 4,
    per_device_train_batch_size=2,
    per_device_eval_batch_size=2,
    gradient_accumulation_steps=2,
    eval_on_start=True,
    eval_strategy="steps",
    eval_steps=8 if LONG else 2,
    logging_steps=1,
    save_strategy="no",
    dataloader_num_workers=1,
    gradient_checkpointing=LEAN,
    bf16=LEAN,
    report_to=[],
    disable_tqdm=True,
)
trainer = transformers.Trainer(
    peft.get_peft_model(model, lora), arguments, train_dataset=examples, eval_dataset=examples[:6]
)
trainer.train()
