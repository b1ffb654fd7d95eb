"""Vision: Captum explains a trained classifier with gradients and with perturbations."""

import torch
from captum import attr
from captum.metrics import sensitivity_max
from captum.robust import PGD
from torch import nn

PACKAGES = ["captum"]


def run():
    images, labels = torch.rand(24, 8, 3, 12, 12), torch.randint(4, (24, 8))
    model = nn.Sequential(
        nn.Conv2d(3, 6, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(150, 4)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for batch, targets in zip(images, labels, strict=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch), targets).backward()
        optimizer.step()
    model.eval()
    image, target = images[0, :1].requires_grad_(), labels[0, 0].item()
    integrated = attr.IntegratedGradients(model)
    maps = [
        integrated.attribute(image, target=target, n_steps=12, return_convergence_delta=True)[0],
        attr.NoiseTunnel(attr.Saliency(model)).attribute(image, target=target, nt_samples=4),
        attr.DeepLift(model).attribute(image, target=target),
        attr.GradientShap(model).attribute(image, images[1], target=target),
        attr.LRP(model[:2]).attribute(image, target=(0, 0, 0)),
        attr.LayerGradCam(model, model[0]).attribute(image, target=target),
        attr.Occlusion(model).attribute(image, (3, 4, 4), strides=(3, 4, 4), target=target),
        sensitivity_max(integrated.attribute, image, n_perturb_samples=2, target=target),
        PGD(model, nn.CrossEntropyLoss(reduction="none"), 0, 1).perturb(
            image, 0.1, 0.02, 12, labels[0, :1]
        ),
    ]
    return [each.detach().numpy() for each in maps], model.state_dict()
