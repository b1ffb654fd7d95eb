"""Probabilistic programming: normflows' Real NVP by reverse KL, and a spline flow by likelihood."""

import normflows as nf
import torch

PACKAGES = ["normflows"]


def train(model, loss_of):
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-4, weight_decay=1e-5)
    losses = []
    for _ in range(25):
        optimizer.zero_grad()
        loss = loss_of(model)
        if not (torch.isnan(loss) | torch.isinf(loss)):
            loss.backward()
            optimizer.step()
        losses.append(loss.to("cpu").data.numpy())
    model.eval()
    log_prob = model.log_prob(torch.cartesian_prod(*[torch.linspace(-3, 3, 12)] * 2))
    log_prob[torch.isnan(log_prob)] = 0
    return losses, log_prob, model.sample(8), model.state_dict()


def run():
    target = nf.distributions.TwoMoons()
    coupling, splines = [], []
    for _ in range(4):
        network = nf.nets.MLP([1, 16, 16, 2], init_zeros=True)
        coupling += [nf.flows.AffineCouplingBlock(network), nf.flows.Permute(2, mode="swap")]
        coupling.append(nf.flows.ActNorm(2))
    for _ in range(2):
        splines.append(nf.flows.AutoregressiveRationalQuadraticSpline(2, 1, 16))
        splines.append(nf.flows.LULinearPermute(2))
    real_nvp = nf.NormalizingFlow(nf.distributions.DiagGaussian(2), coupling, target)
    spline_flow = nf.NormalizingFlow(nf.distributions.DiagGaussian(2, trainable=False), splines)
    return (
        train(real_nvp, lambda model: model.reverse_kld(64)),
        train(spline_flow, lambda model: model.forward_kld(target.sample(64))),
    )
