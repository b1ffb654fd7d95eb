"""Vision: contrastive training with OpenCLIP's model, tokenizer and loss, then zero-shot use."""

import math

import open_clip
import torch

PACKAGES = ["open_clip_torch"]


def run():
    vision = open_clip.CLIPVisionCfg(
        layers=2, width=32, head_width=16, patch_size=8, image_size=32, patch_dropout=0.25
    )
    text = open_clip.CLIPTextCfg(context_length=12, width=16, heads=2, layers=2)
    model = open_clip.CLIP(16, vision, text)
    tokenizer = open_clip.SimpleTokenizer(context_length=12)
    names = ["cat", "dog", "red car", "tree", "old house", "boat", "bird", "diagram"]
    captions = tokenizer([f"a photo of a {name}" for name in names])
    images = torch.randn(8, 3, 32, 32)
    groups = [
        {"params": [each for each in model.parameters() if each.ndim < 2], "weight_decay": 0.0},
        {"params": [each for each in model.parameters() if each.ndim >= 2], "weight_decay": 0.2},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.98), eps=1e-6)
    criterion = open_clip.ClipLoss(cache_labels=True)
    losses = []
    for _ in range(25):
        optimizer.zero_grad()
        loss = criterion(*model(images + 0.1 * torch.randn_like(images), captions))
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            model.logit_scale.clamp_(0, math.log(100))
        losses.append(loss.item())
    model.eval()
    templates = ["a photo of a {}", "a drawing of a {}"]
    classifier = open_clip.build_zero_shot_classifier(model, tokenizer, names, templates)
    with torch.no_grad():
        scores = (100 * model.encode_image(images, normalize=True) @ classifier).softmax(-1)
    return losses, scores.tolist(), model.state_dict()
