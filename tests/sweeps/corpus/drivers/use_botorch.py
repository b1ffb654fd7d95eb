"""Probabilistic programming: BoTorch's loop of fitting a GP and optimising an acquisition."""

import torch
from botorch.acquisition import LogExpectedImprovement, qLogNoisyExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize, Standardize
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from botorch.test_functions import Branin
from gpytorch.mlls import ExactMarginalLogLikelihood

PACKAGES = ["botorch"]


def run():
    problem = Branin(noise_std=0.1, negate=True)
    low, high = problem.bounds
    points = low + (high - low) * torch.rand(10, 2, dtype=torch.double)
    values = problem(points).unsqueeze(-1)
    scores = []
    for count in 1, 2, 1:
        model = SingleTaskGP(
            points, values, input_transform=Normalize(d=2), outcome_transform=Standardize(m=1)
        )
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        if count == 1:
            acquisition = LogExpectedImprovement(model, best_f=values.max())
        else:
            sampler = SobolQMCNormalSampler(torch.Size([16]))
            acquisition = qLogNoisyExpectedImprovement(model, points, sampler=sampler)
        candidates, score = optimize_acqf(
            acquisition, problem.bounds, count, 3, raw_samples=32, options={"maxiter": 25}
        )
        points = torch.cat([points, candidates])
        values = torch.cat([values, problem(candidates).unsqueeze(-1)])
        scores.append(score.item())
    with torch.no_grad():
        posterior = model.posterior(points)
    return scores, points, posterior.mean, posterior.variance, model.state_dict()
