"""Metrics: torchmetrics' collections, logged on small batches that lack some classes."""

import torch
import torchmetrics as tm
from torch import nn
from torchmetrics import clustering, image, retrieval, segmentation

PACKAGES = ["torchmetrics"]


def run():
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 7))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    kinds = [tm.Accuracy, tm.Precision, tm.Recall, tm.F1Score, tm.JaccardIndex, tm.AUROC]
    classes = tm.MetricCollection(
        [
            kind("multiclass", num_classes=6, average="macro")
            for kind in [*kinds, tm.AveragePrecision]
        ]
        + [kind("multiclass", num_classes=6) for kind in (tm.CohenKappa, tm.MatthewsCorrCoef)]
        + [tm.CalibrationError("multiclass", num_classes=6)]
        + [tm.ConfusionMatrix("multiclass", num_classes=6, normalize="true")]
    )
    values = tm.MetricCollection(
        [tm.MeanSquaredError(), tm.R2Score(), tm.PearsonCorrCoef(), tm.SpearmanCorrCoef()]
    )
    means = tm.MetricCollection([tm.MeanMetric(), tm.MinMetric(), tm.MaxMetric()])
    log = []
    for _ in range(2):
        for inputs in torch.randn(13, 8, 8):
            labels, targets = inputs[:, :6].argmax(1), inputs.sum(1)
            outputs = model(inputs)
            logits, estimates = outputs[:, :6], outputs[:, 6]
            loss = nn.functional.cross_entropy(logits, labels)
            loss = loss + nn.functional.mse_loss(estimates, targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            batch = classes(logits, labels) | values(estimates, targets) | means(loss)
            log.append({name: value.tolist() for name, value in batch.items()})
        for collection in classes, values, means:
            log.append({name: value.tolist() for name, value in collection.compute().items()})
            collection.reset()

    pictures, masks = torch.rand(2, 3, 16, 16), torch.randint(3, (2, 2, 8, 8))
    others = [
        image.StructuralSimilarityIndexMeasure(data_range=1.0)(pictures * 0.9, pictures),
        image.PeakSignalNoiseRatio(data_range=1.0)(pictures * 0.9, pictures),
        segmentation.DiceScore(4, average="macro", input_format="index")(*masks),
        segmentation.MeanIoU(4, input_format="index")(*masks),
        retrieval.RetrievalNormalizedDCG()(torch.rand(8), labels > 2, torch.arange(8) // 4),
        tm.AveragePrecision("multiclass", num_classes=7, average=None)(outputs, labels),
        clustering.NormalizedMutualInfoScore()(logits.argmax(1), labels),
    ]
    return log, [value.tolist() for value in others], model.state_dict()
