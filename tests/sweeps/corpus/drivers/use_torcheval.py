"""Metrics: TorchEval's metrics in a training loop, computed and reset every few small batches."""

import torch
from torch import nn
from torcheval import metrics

PACKAGES = ["torcheval"]


def run():
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 6))
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05)
    classes = [
        metrics.MulticlassAccuracy(),
        metrics.MulticlassAccuracy(num_classes=6, average="macro"),
        metrics.MulticlassPrecision(num_classes=6, average="macro"),
        metrics.MulticlassF1Score(num_classes=6, average="macro"),
        metrics.MulticlassAUROC(num_classes=6),
        metrics.MulticlassAUPRC(num_classes=6),
        metrics.MulticlassConfusionMatrix(6, normalize="true"),
    ]
    binary = [metrics.BinaryRecall(), metrics.BinaryAUROC(), metrics.MeanSquaredError()]
    mean, log = metrics.Mean(), []
    for step, inputs in enumerate(torch.randn(32, 4, 8), 1):
        labels = inputs[:, :6].argmax(1)
        logits = model(inputs)
        loss = nn.functional.cross_entropy(logits, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        mean.update(loss)
        for metric in classes:
            metric.update(logits, labels)
        for metric in binary:
            metric.update(logits.softmax(1)[:, 0], (labels == 0).long())
        if step % 4 == 0:
            for metric in mean, *classes, *binary:
                log.append(metric.compute().tolist())
                metric.reset()
    return log, model.state_dict()
