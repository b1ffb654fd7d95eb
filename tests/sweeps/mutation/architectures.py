"""Small, randomly initialised models from transformers, timm and diffusers, with their inputs."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

VOCABULARY, WIDTH, HEADS, LENGTH, BATCH = 96, 32, 4, 8, 4

Batch = dict[str, Tensor]


def library(name: str) -> Any:
    """They are slow to import, and their configurations take more arguments than they declare."""
    return importlib.import_module(name)


def text() -> Batch:
    tokens = torch.randint(3, VOCABULARY, (BATCH, LENGTH))
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def text_pair() -> Batch:
    return text() | {"decoder_input_ids": torch.randint(3, VOCABULARY, (BATCH, 5))}


def speech() -> Batch:
    tokens = torch.randint(3, VOCABULARY, (BATCH, 5))
    return {"input_features": torch.randn(BATCH, 8, 24), "decoder_input_ids": tokens}


def images(name: str, side: int = 32) -> Callable[[], Batch]:
    return lambda: {name: torch.randn(BATCH, 3, side, side) + torch.randn(BATCH, 3, 1, 1)}


def noisy(name: str, **more: Callable[[], Tensor]) -> Callable[[], Batch]:
    def make() -> Batch:
        batch = {name: torch.randn(BATCH, 4, 8, 8), "timestep": torch.randint(1000, (BATCH,))}
        return batch | {key: draw() for key, draw in more.items()}

    return make


@dataclass(frozen=True)
class Architecture:
    library: str
    make: Callable[[], Any]
    inputs: Callable[[], Batch]
    generates: bool = False


def from_transformers(
    family: str, head: str, inputs: Callable[[], Batch] = text, **options: Any
) -> Architecture:
    def make() -> Any:
        transformers = library("transformers")
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        sizes = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": HEADS}
        tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
        # The weights are large enough that generation does not just repeat one token.
        common = sizes | tokens | {"intermediate_size": 2 * WIDTH, "initializer_range": 0.1}
        config = transformers.AutoConfig.for_model(family, **common | options)
        return getattr(transformers, f"AutoModelFor{head}").from_config(config)

    return Architecture("transformers", make, inputs, generates=head in ("CausalLM", "Seq2SeqLM"))


def from_timm(name: str, side: int = 32, **options: Any) -> Architecture:
    def make() -> Any:
        return library("timm").create_model(name, num_classes=10, **options)

    return Architecture("timm", make, images("x", side))


def from_diffusers(name: str, inputs: Callable[[], Batch], **options: Any) -> Architecture:
    def make() -> Any:
        diffusers = library("diffusers")
        diffusers.logging.set_verbosity_error()
        return getattr(diffusers, name)(**options)

    return Architecture("diffusers", make, inputs)


SEQ2SEQ = {"decoder_layers": 2, "decoder_attention_heads": HEADS, "init_std": 0.1}
SEQ2SEQ |= {"encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "decoder_start_token_id": 1}
UNET = {"in_channels": 4, "out_channels": 4, "block_out_channels": (16, 32), "layers_per_block": 1}
UNET |= {"norm_num_groups": 4, "attention_head_dim": 8}

ARCHITECTURES = {
    "GPT-2": from_transformers("gpt2", "CausalLM"),
    "Llama": from_transformers("llama", "CausalLM", num_key_value_heads=2),
    "Mixtral": from_transformers("mixtral", "CausalLM", num_key_value_heads=2, num_local_experts=4),
    "BERT": from_transformers("bert", "MaskedLM"),
    "T5": from_transformers(
        "t5", "Seq2SeqLM", text_pair, d_kv=8, d_ff=64, num_layers=2, decoder_start_token_id=0
    ),
    "BART": from_transformers("bart", "Seq2SeqLM", text_pair, **SEQ2SEQ),
    "ViT": from_transformers(
        "vit", "ImageClassification", images("pixel_values"), image_size=32, num_labels=10
    ),
    "ResNet": from_timm("resnet10t", channels=(8, 16, 16, 32), zero_init_last=False),
    "ConvNeXt": from_timm("convnext_atto", depths=(1,) * 4, dims=(8, 16, 24, 32), ls_init_value=1),
    "Swin": from_timm(
        "swin_tiny_patch4_window7_224",
        img_size=32,
        window_size=4,
        embed_dim=16,
        depths=(2, 1),
        num_heads=(2, 4),
    ),
    "UNet": from_diffusers(
        "UNet2DModel",
        noisy("sample"),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        **UNET,
    ),
    "DiT": from_diffusers(
        "DiTTransformer2DModel",
        noisy("hidden_states", class_labels=partial(torch.randint, 10, (BATCH,))),
        num_attention_heads=HEADS,
        attention_head_dim=8,
        num_layers=2,
        sample_size=8,
    ),
    "Gemma 2": from_transformers(
        "gemma2", "CausalLM", num_key_value_heads=2, head_dim=8, sliding_window=6
    ),
    "GPT-NeoX": from_transformers("gpt_neox", "CausalLM"),
    "DeBERTa": from_transformers(
        "deberta-v2", "MaskedLM", relative_attention=True, pos_att_type=["p2c", "c2p"]
    ),
    "Whisper": from_transformers(
        "whisper", "SpeechSeq2Seq", speech, num_mel_bins=8, max_source_positions=12, **SEQ2SEQ
    ),
    "EfficientNet": from_timm("test_efficientnet_gn"),
    "conditional UNet": from_diffusers(
        "UNet2DConditionModel",
        noisy("sample", encoder_hidden_states=partial(torch.randn, BATCH, 6, 16)),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=16,
        **UNET,
    ),
}
