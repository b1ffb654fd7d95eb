"""Probabilistic programming: Pyro's Bayesian regression, by SVI and by NUTS with warm-up."""

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoNormal

PACKAGES = ["pyro-ppl"]


def model(features, targets=None):
    weight = pyro.sample("weight", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
    bias = pyro.sample("bias", dist.Normal(0.0, 10.0))
    sigma = pyro.sample("sigma", dist.HalfCauchy(1.0))
    with pyro.plate("data", len(features)):
        pyro.sample("obs", dist.Normal(features @ weight + bias, sigma), obs=targets)


def run():
    features = torch.randn(100, 3)
    targets = features @ torch.tensor([1.0, -2.0, 0.5]) + 1 + 0.3 * torch.randn(100)
    pyro.clear_param_store()
    guide = AutoNormal(model)
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.03}), Trace_ELBO())
    losses = [svi.step(features, targets) for _ in range(30)]
    final = svi.evaluate_loss(features, targets)
    predictions = Predictive(model, guide=guide, num_samples=10)(features)

    mcmc = MCMC(NUTS(model, max_tree_depth=5), num_samples=20, warmup_steps=60)
    mcmc.run(features, targets)
    mcmc.summary()
    quantiles = guide.quantiles([0.25, 0.75])
    return losses, final, predictions, quantiles, mcmc.get_samples(), mcmc.diagnostics()
