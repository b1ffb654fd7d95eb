"""Vision: kornia's augmentations, losses and metrics for a denoiser, then image registration."""

import kornia
import kornia.augmentation as augmentation
import torch
from torch import nn

PACKAGES = ["kornia"]


def run():
    images = kornia.filters.gaussian_blur2d(torch.rand(4, 3, 32, 32), (5, 5), (1.5, 1.5))
    augment = augmentation.AugmentationSequential(
        augmentation.ColorJiggle(0.1, 0.1, 0.1, 0.1, p=0.8),
        augmentation.RandomAffine(30, (0.1, 0.1), (0.8, 1.2), p=0.5),
        augmentation.RandomPerspective(0.2, p=0.5),
        augmentation.RandomGrayscale(p=0.2),
        augmentation.RandomErasing(p=0.3),
    )
    model = nn.Sequential(nn.Conv2d(3, 8, 3, 1, 1), nn.ReLU(), nn.Conv2d(8, 3, 3, 1, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    losses = []
    for _ in range(25):
        clean = augment(images)
        restored = model(clean + 0.05 * torch.randn_like(clean)).sigmoid()
        loss = kornia.losses.ssim_loss(restored, clean, 5)
        loss = loss + kornia.losses.charbonnier_loss(restored, clean, reduction="mean")
        loss = loss + (kornia.filters.sobel(restored) - kornia.filters.sobel(clean)).abs().mean()
        loss = loss + 1e-4 * kornia.losses.total_variation(restored).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    with torch.no_grad():
        psnr = kornia.metrics.psnr(model(images).sigmoid(), images, 1.0).item()
    moved = kornia.geometry.translate(images[:1], torch.tensor([[1.0, 2.0]]))
    registrator = kornia.geometry.ImageRegistrator("similarity", pyramid_levels=2, num_iterations=8)
    homography = registrator.register(images[:1], moved)
    edges = kornia.filters.canny(images)
    return losses, psnr, homography, edges, kornia.color.rgb_to_lab(images), model.state_dict()
