"""Diffusion: denoising-diffusion-pytorch's trainer for sequences, with its average and sampling."""

import torch
from denoising_diffusion_pytorch import Dataset1D, GaussianDiffusion1D, Trainer1D, Unet1D

PACKAGES = ["denoising-diffusion-pytorch"]


def run():
    model = Unet1D(dim=8, dim_mults=(1, 2), channels=2, attn_dim_head=8)
    diffusion = GaussianDiffusion1D(
        model, seq_length=16, timesteps=20, sampling_timesteps=5, objective="pred_v"
    )
    trainer = Trainer1D(
        diffusion,
        dataset=Dataset1D(torch.rand(32, 2, 16)),
        train_batch_size=8,
        train_lr=1e-3,
        train_num_steps=25,
        gradient_accumulate_every=2,
        ema_decay=0.995,
        save_and_sample_every=12,
        num_samples=4,
    )
    trainer.train()
    samples = diffusion.sample(batch_size=2)
    ancestral = trainer.ema.ema_model.p_sample_loop((2, 2, 16))
    return samples, ancestral, diffusion.state_dict()
