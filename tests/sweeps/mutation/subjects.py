"""The programs that get mutated: small real models in training, inference and generation."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# Its configurations take more arguments than they declare.
transformers: Any = importlib.import_module("transformers")

VOCABULARY, WIDTH, HEADS, LENGTH, BATCH = 96, 32, 4, 8, 4
# Large enough that generation does not just repeat one token.
SPREAD = 0.2


def gpt2(dropout: float) -> Any:
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY,
        n_embd=WIDTH,
        n_layer=2,
        n_head=HEADS,
        initializer_range=SPREAD,
        bos_token_id=1,
        eos_token_id=2,
        **dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], dropout),
    )
    return transformers.GPT2LMHeadModel(config)


def llama(dropout: float) -> Any:
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=2,
        num_attention_heads=HEADS,
        num_key_value_heads=2,
        initializer_range=SPREAD,
        attention_dropout=dropout,
    )
    return transformers.LlamaForCausalLM(config)


def bert(dropout: float) -> Any:
    config = transformers.BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=2,
        num_attention_heads=HEADS,
        initializer_range=SPREAD,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
    )
    return transformers.BertForMaskedLM(config)


def t5(dropout: float) -> Any:
    config = transformers.T5Config(
        vocab_size=VOCABULARY,
        d_model=WIDTH,
        d_kv=WIDTH // HEADS,
        d_ff=2 * WIDTH,
        num_layers=2,
        num_heads=HEADS,
        dropout_rate=dropout,
        initializer_factor=2.0,
        decoder_start_token_id=0,
    )
    return transformers.T5ForConditionalGeneration(config)


def resnet(dropout: float) -> Any:
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[2, 2], layer_type="basic", num_labels=5
    )
    return transformers.ResNetForImageClassification(config)


MODELS: dict[str, Callable[[float], Any]] = {
    "GPT-2": gpt2,
    "Llama": llama,
    "BERT": bert,
    "T5": t5,
    "ResNet": resnet,
}
PROGRAMS = [(name, task) for name in MODELS for task in ("training", "inference")] + [
    (name, "generate") for name in ("GPT-2", "Llama", "T5")
]


@dataclass
class Subject:
    """One program with its model and data. A change may edit any field before it runs."""

    name: str
    task: str
    model: Any
    batch: dict[str, Tensor]
    seed: int
    parts: int = 1
    foreach: bool = False
    use_cache: bool = True

    @classmethod
    def make(cls, name: str, task: str, seed: int) -> "Subject":
        torch.manual_seed(seed)
        model = MODELS[name](0.1 * (seed % 2)).train(task == "training")
        if name == "ResNet":
            images = torch.randn(BATCH, 3, 32, 32)
            batch = {"pixel_values": images, "labels": torch.randint(5, (BATCH,))}
        else:
            tokens = torch.randint(3, VOCABULARY, (BATCH, LENGTH))
            mask = torch.ones_like(tokens)
            mask[0, : seed % 3] = 0
            batch = {"input_ids": tokens, "attention_mask": mask, "labels": tokens.flip(1)}
        if task == "generate":
            del batch["labels"]
        return cls(name, task, model, batch, seed)

    def run(self) -> list[Tensor]:
        """Returns the program's results without reading them, which is the hard case."""
        torch.manual_seed(self.seed)
        if self.task == "generate":
            options = {"max_new_tokens": 4, "min_new_tokens": 4, "use_cache": self.use_cache}
            return [self.model.generate(**self.batch, **options, pad_token_id=0)]
        if self.task == "inference":
            with torch.no_grad():
                return [torch.cat([self.model(**part).logits for part in self.split_batch()])]
        weights = list(self.model.parameters())
        optimizer = torch.optim.SGD(weights, lr=0.05, momentum=0.9, foreach=self.foreach)
        for _ in range(2):
            optimizer.zero_grad()
            for part in self.split_batch():
                (self.model(**part).loss / self.parts).backward()
            optimizer.step()
        return weights

    def split_batch(self) -> list[dict[str, Tensor]]:
        chunks = {key: value.chunk(self.parts) for key, value in self.batch.items()}
        return [{key: chunks[key][part] for key in chunks} for part in range(self.parts)]
