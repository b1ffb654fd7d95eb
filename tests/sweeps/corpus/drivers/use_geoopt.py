"""Optimizers: Geoopt's Riemannian Adam, SGD and line search, on three manifolds."""

import geoopt
import torch

PACKAGES = ["geoopt"]


def minimise(optimizer, loss_of):
    def closure():
        optimizer.zero_grad()
        loss = loss_of()
        loss.backward()
        return loss.item()

    return [optimizer.step(closure) for _ in range(25)]


def run():
    data = torch.randn(64, 6) * torch.arange(1, 7)
    ball, stiefel, sphere = geoopt.PoincareBall(), geoopt.Stiefel(), geoopt.Sphere()
    points = geoopt.ManifoldParameter(ball.random(8, 2, std=0.1).data, manifold=ball)
    basis = geoopt.ManifoldParameter(stiefel.random(6, 2).data, manifold=stiefel)
    axis = geoopt.ManifoldParameter(sphere.random(6).data, manifold=sphere)
    hops = (torch.arange(8.0)[:, None] - torch.arange(8.0)).abs()
    losses = [
        minimise(
            geoopt.optim.RiemannianAdam([points], lr=0.05, stabilize=10),
            lambda: (ball.dist(points[:, None], points[None]) - hops).square().mean(),
        ),
        minimise(
            geoopt.optim.RiemannianSGD([basis], lr=1e-3, momentum=0.9),
            lambda: (data - data @ basis @ basis.T).square().sum(1).mean(),
        ),
        minimise(
            geoopt.optim.RiemannianLineSearch([axis]),
            lambda: (data @ axis).square().mean(),
        ),
    ]
    return losses, [parameter.data for parameter in (points, basis, axis)]
