"""Vision: lightly's MoCo and DINO, with momentum encoders, a memory bank and a k-NN evaluation."""

import copy

import torch
from lightly.loss import DINOLoss, NTXentLoss
from lightly.models.modules import DINOProjectionHead, MoCoProjectionHead
from lightly.models.utils import deactivate_requires_grad, update_momentum
from lightly.transforms import MoCoV2Transform
from lightly.utils.benchmarking import knn_predict
from lightly.utils.scheduler import cosine_schedule
from torch import nn
from torchvision.transforms.functional import to_pil_image

PACKAGES = ["lightly"]


def run():
    images, labels = torch.rand(8, 3, 24, 24), torch.randint(3, (8,))
    pictures, transform = [to_pil_image(each) for each in images], MoCoV2Transform(input_size=16)
    results = {}
    for method in "moco", "dino":
        backbone = nn.Sequential(
            nn.Conv2d(3, 16, 3, bias=False), nn.BatchNorm2d(16), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
        ).append(nn.Flatten())
        if method == "moco":
            head, criterion = MoCoProjectionHead(16, 32, 8), NTXentLoss(memory_bank_size=(32, 8))
            teacher_head = copy.deepcopy(head)
        else:
            head = DINOProjectionHead(16, 32, 8, 32, freeze_last_layer=1)
            teacher_head = DINOProjectionHead(16, 32, 8, 32)
            criterion = DINOLoss(output_dim=32, warmup_teacher_temp_epochs=2)
        student = nn.Sequential(backbone, head)
        teacher = nn.Sequential(copy.deepcopy(backbone), teacher_head)
        deactivate_requires_grad(teacher)
        optimizer = torch.optim.Adam(student.parameters(), lr=1e-3)
        losses = []
        for step in range(20):
            views = torch.utils.data.default_collate([transform(each) for each in pictures])
            update_momentum(student, teacher, m=cosine_schedule(step, 20, 0.996, 1))
            if method == "moco":
                loss = criterion(student(views[0]), teacher(views[1]).detach())
                loss.backward()
            else:
                outputs = [[network(view) for view in views] for network in (teacher, student)]
                loss = criterion(*outputs, epoch=step // 5)
                loss.backward()
                head.cancel_last_layer_gradients(current_epoch=step // 5)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        with torch.no_grad():
            features = nn.functional.normalize(backbone.eval()(images))
        neighbours = knn_predict(features, features.T, labels, num_classes=3, knn_k=3)
        results[method] = losses, neighbours, teacher.state_dict()
    return results
