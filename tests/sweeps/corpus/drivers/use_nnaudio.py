"""Audio: a classifier on nnAudio's trainable mel spectrogram, then its other transforms."""

import torch
from nnAudio import features
from torch import nn

PACKAGES = ["nnAudio"]


def run():
    labels = torch.randint(3, (24, 4))
    times = torch.arange(4096) / 8000
    waves = (2 * torch.pi * 220 * (labels[..., None] + 1) * times).sin()
    waves += 0.1 * torch.randn_like(waves)
    waves[:, 0, 3000:] = 0  # a shorter clip, padded
    settings = {"sr": 8000, "n_fft": 256, "hop_length": 128, "verbose": False}
    mel = features.MelSpectrogram(n_mels=16, trainable_mel=True, trainable_STFT=True, **settings)
    head = nn.Sequential(nn.BatchNorm1d(16), nn.Flatten(), nn.LazyLinear(3))
    model = nn.Sequential(mel, head)
    model(waves[0])
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    losses = []
    for batch, targets in zip(waves, labels, strict=True):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(batch), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    stft = features.STFT(iSTFT=True, **settings)
    outputs = [
        stft.inverse(stft(waves[0]), length=4096),
        features.MFCC(n_mfcc=8, n_mels=16, **settings)(waves[0]),
        features.CQT(sr=8000, fmin=220, n_bins=24, verbose=False)(waves[0]),
    ]
    return losses, [output.numpy() for output in outputs], model.state_dict()
