"""Graphs: an equivariant convolution from e3nn's parts, fitted to energies and forces."""

import torch
from e3nn import nn, o3
from e3nn.math import soft_one_hot_linspace

PACKAGES = ["e3nn"]


class Potential(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.harmonics = o3.Irreps.spherical_harmonics(2)
        self.gate = nn.Gate("4x0e", [torch.nn.functional.silu], "2x0e", [torch.sigmoid], "2x1o")
        self.product = o3.FullyConnectedTensorProduct(
            self.harmonics, self.harmonics, self.gate.irreps_in, shared_weights=False
        )
        self.radial = nn.FullyConnectedNet([6, 16, self.product.weight_numel], torch.tanh)
        self.norm = nn.NormActivation(self.gate.irreps_out, torch.sigmoid)
        self.readout = o3.FullyConnectedTensorProduct(*[self.gate.irreps_out] * 2, "0e")

    def forward(self, positions):
        source, target = (~torch.eye(len(positions), dtype=torch.bool)).nonzero().T
        edges = positions[source] - positions[target]
        angles = o3.spherical_harmonics(self.harmonics, edges, True, normalization="component")
        basis = soft_one_hot_linspace(
            edges.norm(dim=1), 0.0, 3.0, 6, basis="smooth_finite", cutoff=True
        )
        nodes = angles.new_zeros(len(positions), 9).index_add(0, target, angles) / 2
        messages = self.product(nodes[source], angles, self.radial(basis))
        nodes = messages.new_zeros(len(positions), messages.shape[1]).index_add(0, target, messages)
        nodes = self.norm(self.gate(nodes / 2))
        return self.readout(nodes, nodes).sum()


def run():
    model, losses = Potential(), []
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for cloud in torch.randn(25, 5, 3) * 0.7:
        offsets = cloud - cloud.mean(0)
        positions = cloud.clone().requires_grad_()
        energy = model(positions)
        (gradient,) = torch.autograd.grad(energy, positions, create_graph=True)
        loss = (energy - offsets.square().sum() / 2).square() + (gradient - offsets).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    with torch.no_grad():
        return losses, model(cloud), model(cloud @ o3.rand_matrix().T), model.state_dict()
