"""Audio: torchaudio's mel features, SpecAugment and Conformer under CTC, with an error rate."""

import torch
import torchaudio
from torch import nn
from torchaudio import functional, transforms

PACKAGES = ["torchaudio"]


def run():
    lengths = torch.tensor([4000, 3600, 3000, 2400])
    tones = torch.sin(torch.rand(4, 1) * torch.arange(4000))
    waves = functional.add_noise(tones, torch.randn(4, 4000), torch.full((4,), 10.0))
    waves = functional.highpass_biquad(waves, 16000, 80) * (torch.arange(4000) < lengths[:, None])
    texts, text_lengths = torch.randint(1, 8, (4, 5)), torch.tensor([5, 4, 4, 2])
    features = nn.Sequential(
        transforms.Resample(16000, 8000),
        transforms.MelSpectrogram(8000, n_fft=200, hop_length=80, n_mels=16),
        transforms.AmplitudeToDB(top_db=80),
    )
    augment = nn.Sequential(transforms.FrequencyMasking(3), transforms.TimeMasking(4))
    encoder, head = torchaudio.models.Conformer(16, 2, 32, 1, 7, dropout=0.1), nn.Linear(16, 8)
    model, frames = nn.ModuleList([encoder, head]), lengths // 160 + 1
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    criterion, losses = nn.CTCLoss(zero_infinity=True), []
    for _ in range(30):
        hidden, sizes = encoder(augment(features(waves) / 20).transpose(1, 2), frames)
        loss = criterion(head(hidden).log_softmax(-1).transpose(0, 1), texts, sizes, text_lengths)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    model.eval()
    with torch.inference_mode():
        emissions = head(encoder(features(waves).transpose(1, 2) / 20, frames)[0]).log_softmax(-1)
        decoded = [
            token for token in emissions[0].argmax(-1).unique_consecutive().tolist() if token
        ]
        alignment = functional.forced_align(emissions[:1], texts[:1])
    rebuilt = transforms.GriffinLim(200, n_iter=4)(transforms.Spectrogram(200)(waves))
    analysis = (
        transforms.MFCC(n_mfcc=13)(waves),
        functional.spectral_centroid(tones, 16000, 0, torch.hann_window(200), 200, 100, 200),
    )
    errors = functional.edit_distance(decoded, texts[0].tolist())
    return losses, errors, alignment, rebuilt, analysis, model.state_dict()
