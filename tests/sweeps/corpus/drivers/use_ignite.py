"""Metrics: Ignite's trainer and evaluator, with metrics, a schedule, checkpoints and an average."""

import torch
from ignite import handlers, metrics
from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

PACKAGES = ["pytorch-ignite"]


def run():
    inputs = torch.randn(92, 8)
    labels = inputs[:, :6].argmax(1)
    training = DataLoader(TensorDataset(inputs[:80], labels[:80]), batch_size=8, shuffle=True)
    validation = DataLoader(TensorDataset(inputs[80:], labels[80:]), batch_size=4)
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 6))
    optimizer, criterion = torch.optim.RMSprop(model.parameters(), lr=0.005), nn.CrossEntropyLoss()
    trainer = create_supervised_trainer(model, optimizer, criterion)
    metrics.RunningAverage(output_transform=lambda loss: loss).attach(trainer, "loss")
    average = handlers.EMAHandler(model, momentum=0.1)
    average.attach(trainer)
    matrix = metrics.ConfusionMatrix(6)
    measures = {
        "accuracy": metrics.Accuracy(),
        "loss": metrics.Loss(criterion),
        "precision": metrics.Precision(),
        "recall": metrics.Recall(average=True),
        "f1": metrics.Fbeta(1.0),
        "iou": metrics.mIoU(matrix),
        "entropy": metrics.Entropy(),
    }
    evaluator = create_supervised_evaluator(average.ema_model, measures)
    schedule = handlers.PiecewiseLinear(optimizer, "lr", [(0, 0.0), (5, 0.005), (30, 0.0)])
    trainer.add_event_handler(Events.ITERATION_STARTED, schedule)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, handlers.TerminateOnNan())
    best = handlers.ModelCheckpoint("checkpoints", score_name="accuracy", require_empty=False)
    evaluator.add_event_handler(Events.COMPLETED, best, {"model": model})
    log = []

    @trainer.on(Events.EPOCH_COMPLETED)
    def validate():
        log.append((trainer.state.metrics["loss"], dict(evaluator.run(validation).metrics)))
        print(log[-1])

    trainer.run(training, max_epochs=3)
    return log, model.state_dict()
