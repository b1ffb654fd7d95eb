"""Quantisation: autoencoders around vector-quantize-pytorch's codebooks and scalar quantisers."""

import torch
from torch import nn
from vector_quantize_pytorch import FSQ, LFQ, ResidualVQ, VectorQuantize

PACKAGES = ["vector-quantize-pytorch"]


def run():
    results = []
    for quantizer in [
        VectorQuantize(dim=8, codebook_size=32, kmeans_init=True, threshold_ema_dead_code=2),
        ResidualVQ(dim=8, codebook_size=16, num_quantizers=3, quantize_dropout=True),
        FSQ(dim=8, levels=[8, 5, 5]),
        LFQ(dim=8, codebook_size=16, entropy_loss_weight=0.1),
    ]:
        model = nn.ModuleList([nn.Linear(12, 8), quantizer, nn.Linear(8, 12)])
        encoder, _, decoder = model
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
        for inputs in torch.randn(25, 4, 16, 12):
            codes, indices, *penalties = quantizer(encoder(inputs))
            loss = (decoder(codes) - inputs).abs().mean() + sum(each.sum() for each in penalties)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            results.append((loss.item(), indices.unique().numel()))
        model.eval()
        with torch.no_grad():
            results.append((quantizer(encoder(inputs))[1], model.state_dict()))
    return results
