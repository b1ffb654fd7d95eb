"""Metrics: pytorch-metric-learning's sampler, miners, losses and accuracy calculator."""

import torch
from pytorch_metric_learning import distances, losses, miners, reducers, samplers
from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator
from pytorch_metric_learning.utils.inference import CustomKNN
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

PACKAGES = ["pytorch-metric-learning"]


def run():
    labels = torch.arange(96) % 6
    inputs = torch.randn(6, 12)[labels] + torch.randn(96, 12)
    sampler = samplers.MPerClassSampler(labels, 4, batch_size=16, length_before_new_iter=400)
    loader = DataLoader(TensorDataset(inputs, labels), batch_size=16, sampler=sampler)
    calculator = AccuracyCalculator(
        exclude=("NMI", "AMI"), k="max_bin_count", knn_func=CustomKNN(distances.CosineSimilarity())
    )
    results = []
    for criterion, miner in [
        (
            losses.TripletMarginLoss(0.2, reducer=reducers.ThresholdReducer(low=0)),
            miners.TripletMarginMiner(0.2, type_of_triplets="semihard"),
        ),
        (losses.MultiSimilarityLoss(), miners.MultiSimilarityMiner()),
        (losses.CrossBatchMemory(losses.NTXentLoss(), 8, memory_size=32), None),
        (losses.SupConLoss(), None),
        (losses.ArcFaceLoss(6, 8), None),
    ]:
        model = nn.Sequential(nn.Linear(12, 16), nn.ReLU(), nn.Linear(16, 8))
        optimizer = torch.optim.Adam([*model.parameters(), *criterion.parameters()], lr=0.01)
        for batch, classes in loader:
            optimizer.zero_grad()
            embeddings = model(batch)
            loss = criterion(embeddings, classes, miner(embeddings, classes) if miner else None)
            loss.backward()
            optimizer.step()
            results.append(loss.item())
        with torch.no_grad():
            results.append((calculator.get_accuracy(model(inputs), labels), model.state_dict()))
    return results
