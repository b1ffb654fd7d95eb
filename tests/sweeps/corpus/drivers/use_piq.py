"""Metrics: PIQ's measures of image quality, as losses for a denoiser and then to score it."""

import piq
import torch
from torch import nn

PACKAGES = ["piq"]


def run():
    images = nn.functional.interpolate(torch.rand(4, 3, 12, 12), size=96, mode="bilinear")
    model = nn.Sequential(nn.Conv2d(3, 8, 3, 1, 1), nn.ReLU(), nn.Conv2d(8, 3, 3, 1, 1))
    criteria = [piq.SSIMLoss(), piq.GMSDLoss(), piq.HaarPSILoss(), piq.TVLoss()]
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    losses = []
    for _ in range(22):
        restored = model(images + 0.1 * torch.randn_like(images)).sigmoid()
        loss = sum(criterion(restored, images) for criterion in criteria[:-1])
        loss = loss + 1e-3 * criteria[-1](restored)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    measures = piq.psnr, piq.ssim, piq.vif_p, piq.fsim, piq.vsi, piq.mdsi, piq.dss, piq.haarpsi
    with torch.no_grad():
        restored = model(images).sigmoid()
        scores = [
            measure(candidate, images).item()
            for measure in measures
            for candidate in (restored, images)
        ]
    real, generated = torch.rand(200, 16), torch.rand(200, 16)
    distances = [metric(real, generated).item() for metric in (piq.FID(), piq.KID())]
    return losses, scores, distances, model.state_dict()
