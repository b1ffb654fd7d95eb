"""Vision: timm's training recipe, with mixup, stochastic depth, a schedule and a moving average."""

import timm
import torch
from timm.data import Mixup
from timm.loss import SoftTargetCrossEntropy
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler
from timm.utils import ModelEmaV3, accuracy

PACKAGES = ["timm"]


def run():
    model = timm.create_model("test_efficientnet", num_classes=10, drop_path_rate=0.1)
    average = ModelEmaV3(model)
    optimizer = create_optimizer_v2(model, "adamw", lr=1e-3, weight_decay=0.05)
    schedule = CosineLRScheduler(optimizer, t_initial=30, warmup_t=3, warmup_lr_init=1e-6)
    mixup, criterion = Mixup(0.8, 1.0, num_classes=10), SoftTargetCrossEntropy()
    images, labels = torch.randn(32, 3, 32, 32), torch.randint(10, (32,))
    losses = []
    for step in range(30):
        batch = torch.randperm(32)[:8]
        inputs, targets = mixup(images[batch], labels[batch])
        loss = criterion(model(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        average.update(model, step=step)
        schedule.step(step + 1)
        losses.append(loss.item())
    with torch.no_grad():
        top_1, top_5 = accuracy(average.module(images), labels, topk=(1, 5))
    return losses, top_1.item(), top_5.item(), model.state_dict()
