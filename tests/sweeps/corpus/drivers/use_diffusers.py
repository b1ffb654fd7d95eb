"""Diffusion: diffusers trains a UNet with min-SNR weights, and samples with seven schedulers."""

import os

os.environ["HF_HUB_OFFLINE"] = "1"

import diffusers
import torch
from diffusers.optimization import get_cosine_schedule_with_warmup
from diffusers.training_utils import EMAModel, compute_snr

PACKAGES = ["diffusers"]
SCHEDULERS = [
    "DDIM",
    "PNDM",
    "DPMSolverMultistep",
    "UniPCMultistep",
    "EulerAncestralDiscrete",
    "KDPM2Discrete",
]


def run():
    model = diffusers.UNet2DModel(
        sample_size=8,
        layers_per_block=1,
        block_out_channels=(8, 16),
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    noising, average = diffusers.DDPMScheduler(), EMAModel(model.parameters(), use_ema_warmup=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    schedule = get_cosine_schedule_with_warmup(optimizer, 3, 25)
    images, losses, samples = torch.rand(4, 3, 8, 8) * 2 - 1, [], []
    for _ in range(25):
        noise, times = torch.randn_like(images), torch.randint(1000, (4,))
        predicted = model(noising.add_noise(images, noise, times), times).sample
        snr = compute_snr(noising, times)
        errors = torch.nn.functional.mse_loss(predicted, noise, reduction="none").mean((1, 2, 3))
        loss = (errors * snr.clamp(max=5) / snr).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        average.step(model.parameters())
        losses.append(loss.item())
    average.copy_to(model.parameters())
    pipeline = diffusers.DDPMPipeline(model.eval(), noising)
    samples.append(pipeline(batch_size=2, num_inference_steps=5, output_type="np").images)
    for name in SCHEDULERS:
        sampler = getattr(diffusers, f"{name}Scheduler").from_config(noising.config)
        sampler.set_timesteps(6)
        sample = torch.randn(2, 3, 8, 8) * sampler.init_noise_sigma
        for time in sampler.timesteps:
            with torch.no_grad():
                predicted = model(sampler.scale_model_input(sample, time), time).sample
            sample = sampler.step(predicted, time, sample).prev_sample
        samples.append(sample.numpy())
    return losses, samples, model.state_dict()
