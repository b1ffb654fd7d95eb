"""Optimizers: Opacus' private SGD, with Poisson sampling, virtual batches and ghost clipping."""

import torch
from opacus import PrivacyEngine
from opacus.utils.batch_memory_manager import BatchMemoryManager
from opacus.validators import ModuleValidator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

PACKAGES = ["opacus"]


def run():
    data = TensorDataset(torch.randn(80, 1, 6, 6), torch.randint(3, (80,)))
    results = []
    for mode in "hooks", "ghost":
        layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 3)
        model, criterion = ModuleValidator.fix(nn.Sequential(*layers)), nn.CrossEntropyLoss()
        engine = PrivacyEngine(accountant="rdp")
        private = engine.make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), lr=0.05),
            criterion=criterion,
            data_loader=DataLoader(data, batch_size=8),
            noise_multiplier=1.1,
            max_grad_norm=1.0,
            grad_sample_mode=mode,
        )
        if mode == "ghost":
            model, optimizer, criterion, loader = private
        else:
            model, optimizer, loader = private
        for _ in range(3):
            with BatchMemoryManager(
                data_loader=loader, max_physical_batch_size=6, optimizer=optimizer
            ) as batches:
                for images, labels in batches:
                    optimizer.zero_grad()
                    loss = criterion(model(images), labels)
                    loss.backward()
                    optimizer.step()
                    results.append(loss.item())
        with torch.no_grad():
            logits = model.eval()(data.tensors[0])
        results.append((engine.get_epsilon(1e-5), logits, model.state_dict()))
    return results
