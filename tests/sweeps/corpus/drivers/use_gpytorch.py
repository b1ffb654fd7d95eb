"""Probabilistic programming: GPyTorch's exact regression and variational classification."""

import gpytorch
import torch
from gpytorch import kernels, likelihoods, mlls, variational

PACKAGES = ["gpytorch"]


class Exact(gpytorch.models.ExactGP):
    def __init__(self, inputs, targets, kernel):
        super().__init__(inputs, targets, likelihoods.GaussianLikelihood())
        self.mean_module, self.covar_module = gpytorch.means.ConstantMean(), kernel

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


class Sparse(gpytorch.models.ApproximateGP):
    def __init__(self, points):
        posterior = variational.CholeskyVariationalDistribution(len(points))
        super().__init__(variational.VariationalStrategy(self, points, posterior))
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = kernels.ScaleKernel(kernels.RBFKernel())

    forward = Exact.forward


def fit(model, likelihood, objective, inputs, targets):
    optimizer = torch.optim.Adam(objective.parameters(), lr=0.1)
    losses = []
    for _ in range(25):
        optimizer.zero_grad()
        loss = -objective(model(inputs), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    objective.eval()
    with torch.no_grad(), gpytorch.settings.fast_pred_var():
        prediction = likelihood(model(torch.linspace(0, 1, 21)))
        return losses, prediction.mean, prediction.variance, model.state_dict()


def run():
    x = torch.linspace(0, 1, 40)
    y = torch.sin(6.28 * x) + 0.2 * torch.randn(40)
    mixture = kernels.SpectralMixtureKernel(num_mixtures=2)
    mixture.initialize_from_data(x, y)
    results = []
    for kernel in kernels.ScaleKernel(kernels.MaternKernel() + kernels.PeriodicKernel()), mixture:
        model = Exact(x, y, kernel)
        if kernel is mixture:
            model.likelihood.noise = 1e-4  # the lower bound, for data that is taken to be exact
        objective = mlls.ExactMarginalLogLikelihood(model.likelihood, model)
        results.append(fit(model, model.likelihood, objective, x, y))
    for likelihood, targets in [
        (likelihoods.BernoulliLikelihood(), (y > 0).float()),
        (likelihoods.GaussianLikelihood(), y),
    ]:
        model = Sparse(x[::5, None])
        objective = mlls.VariationalELBO(likelihood, model, num_data=len(x))
        results.append(fit(model, likelihood, objective, x, targets))
    return results
