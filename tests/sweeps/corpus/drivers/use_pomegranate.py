"""Probabilistic programming: pomegranate's mixtures, hidden Markov models and Bayesian networks."""

import torch
from pomegranate.bayesian_network import BayesianNetwork
from pomegranate.distributions import Categorical, Normal
from pomegranate.gmm import GeneralMixtureModel
from pomegranate.hmm import DenseHMM

PACKAGES = ["pomegranate"]


def run():
    points = torch.randn(150, 2) + 2 * torch.randint(3, (150, 1))
    mixture = GeneralMixtureModel(
        [Normal() for _ in range(3)], max_iter=25, tol=1e-4, random_state=0, verbose=True
    ).fit(points)
    results = [mixture.predict(points), mixture.log_probability(points).sum().item()]

    sequences = torch.randint(4, (12, 10, 1))
    chain = DenseHMM(
        [Categorical([[0.25, 0.25, 0.25, 0.25]]), Categorical([[0.1, 0.4, 0.4, 0.1]])],
        edges=[[0.8, 0.2], [0.0, 0.9]],
        starts=[1.0, 0.0],
        ends=[0.0, 0.1],
        max_iter=25,
        tol=1e-4,
        verbose=True,
    ).fit(sequences)
    results += [chain.predict(sequences), chain.predict_proba(sequences), chain.viterbi(sequences)]

    table = torch.randint(2, (60, 4))
    network = BayesianNetwork(algorithm="chow-liu").fit(table)
    partial = torch.masked.MaskedTensor(table[:5], mask=torch.rand(5, 4) > 0.3)
    results += [network.log_probability(table), network.predict(partial)]
    return results, mixture.state_dict(), chain.state_dict()
