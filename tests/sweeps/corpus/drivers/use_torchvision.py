"""Vision: torchvision's Mask R-CNN, with v2 transforms, a warm-up, its losses and inference."""

import torch
from torchvision import tv_tensors
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import Conv2dNormActivation, MultiScaleRoIAlign, box_iou, masks_to_boxes
from torchvision.transforms import v2

PACKAGES = ["torchvision"]


def sample(objects):
    masks = torch.zeros(objects, 64, 64, dtype=torch.uint8)
    for mask, (x, y) in zip(masks, torch.randint(40, (objects, 2)).tolist(), strict=True):
        mask[y : y + 20, x : x + 16] = 1
    image = torch.randint(60, (3, 64, 64), dtype=torch.uint8) + 150 * masks.any(0)
    boxes = tv_tensors.BoundingBoxes(masks_to_boxes(masks), format="XYXY", canvas_size=(64, 64))
    labels = torch.randint(1, 3, (objects,))
    target = {"boxes": boxes, "labels": labels, "masks": tv_tensors.Mask(masks)}
    return tv_tensors.Image(image.to(torch.uint8)), target


def run():
    backbone = torch.nn.Sequential(*(Conv2dNormActivation(n, 8, stride=2) for n in (3, 8, 8)))
    backbone.out_channels = 8
    model = MaskRCNN(
        backbone,
        min_size=64,
        max_size=64,
        rpn_anchor_generator=AnchorGenerator(((16, 32),), ((0.5, 1.0, 2.0),)),
        rpn_post_nms_top_n_train=32,
        rpn_post_nms_top_n_test=16,
        box_roi_pool=MultiScaleRoIAlign(["0"], 3, 2),
        box_batch_size_per_image=16,
        mask_roi_pool=MultiScaleRoIAlign(["0"], 7, 2),
        mask_head=MaskRCNNHeads(8, [8], 1),
        box_predictor=FastRCNNPredictor(1024, 3),
        mask_predictor=MaskRCNNPredictor(8, 8, 3),
    )
    augment = v2.Compose(
        [v2.RandomPhotometricDistort(), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float, True)]
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.005, momentum=0.9, weight_decay=5e-4)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 1e-3, total_iters=10)
    history = []
    for step in range(25):
        images, targets = zip(augment(*sample(2)), augment(*sample(1 + step % 3)), strict=True)
        losses = model(images, targets)
        optimizer.zero_grad()
        sum(losses.values()).backward()
        optimizer.step()
        warm_up.step()
        history.append({name: loss.item() for name, loss in losses.items()})
    with torch.inference_mode():
        found = model.eval()(images)
    return history, found, box_iou(found[0]["boxes"], targets[0]["boxes"]), model.state_dict()
