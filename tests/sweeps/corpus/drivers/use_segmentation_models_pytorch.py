"""Vision: a U-Net from segmentation-models-pytorch, with its losses and per-image metrics."""

import segmentation_models_pytorch as smp
import torch

PACKAGES = ["segmentation-models-pytorch"]


def run():
    model = smp.Unet(
        "mobilenet_v2",
        encoder_weights=None,
        encoder_depth=3,
        decoder_channels=(16, 8, 8),
        classes=1,
    )
    criteria = [
        smp.losses.DiceLoss("binary", from_logits=True),
        smp.losses.FocalLoss("binary"),
        smp.losses.LovaszLoss("binary"),
    ]
    masks = torch.nn.functional.interpolate((torch.rand(16, 1, 4, 4) > 0.7).float(), size=32)
    masks[::5] = 0  # Some images show no object.
    images = masks + 0.3 * torch.randn(16, 3, 32, 32)
    loader = torch.utils.data.DataLoader(list(zip(images, masks, strict=True)), 4, shuffle=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 28, eta_min=1e-5)
    history = []
    for _ in range(7):
        model.train()
        for inputs, targets in loader:
            logits = model(inputs)
            loss = sum(criterion(logits, targets) for criterion in criteria)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            history.append(loss.item())
        predicted = (model.predict(images).sigmoid() > 0.5).long()
        counts = smp.metrics.get_stats(predicted, masks.long(), mode="binary")
        for metric in smp.metrics.iou_score, smp.metrics.f1_score, smp.metrics.recall:
            history += [
                metric(*counts, reduction=how).item() for how in ("micro", "micro-imagewise")
            ]
    return history, model.state_dict()
