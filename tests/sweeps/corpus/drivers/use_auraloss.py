"""Audio: a network learns a stereo distortion effect under auraloss's spectral and time losses."""

import auraloss
import torch
from torch import nn

PACKAGES = ["auraloss", "scipy"]


def run():
    model = nn.Sequential(nn.Conv1d(2, 8, 9, padding=4), nn.PReLU(), nn.Conv1d(8, 2, 9, padding=4))
    sizes = {"fft_sizes": [128, 256], "hop_sizes": [32, 64], "win_lengths": [128, 200]}
    criteria = [
        auraloss.freq.MultiResolutionSTFTLoss(
            **sizes, perceptual_weighting=True, sample_rate=44100
        ),
        auraloss.freq.SumAndDifferenceSTFTLoss(**sizes),
        auraloss.time.ESRLoss(),
        auraloss.time.DCLoss(),
        auraloss.time.LogCoshLoss(),
    ]
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    losses = []
    for _ in range(30):
        dry = 0.3 * torch.randn(4, 2, 1024)
        dry[0, :, 600:] = 0  # A short clip is padded with silence.
        wet, output = torch.tanh(3 * dry), model(dry)
        loss = sum(criterion(output, wet) for criterion in criteria)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    metrics = auraloss.time.SISDRLoss(), auraloss.time.SNRLoss(), auraloss.freq.STFTLoss()
    with torch.no_grad():
        scores = [metric(model(dry), wet).item() for metric in metrics]
    return losses, scores, model.state_dict()
