"""Probabilistic programming: Zuko's conditional flows, fitted by likelihood and then sampled."""

import torch
import zuko

PACKAGES = ["zuko"]


def run():
    context = torch.randn(128, 2)
    data = context.sum(1, keepdim=True).tanh() + 0.5 * torch.randn(128, 3)
    loader = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(data, context), batch_size=16, shuffle=True
    )
    results = []
    for kind in zuko.flows.NSF, zuko.flows.MAF, zuko.flows.NAF:
        flow = kind(3, 2, transforms=2, hidden_features=[16, 16])
        optimizer = torch.optim.Adam(flow.parameters(), lr=1e-3)
        for _ in range(3):
            losses = []
            for x, c in loader:
                loss = -flow(c).log_prob(x).mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.detach())
            results.append(torch.stack(losses).mean().item())
        results.append((flow(context[0]).sample((8,)), flow.state_dict()))
    return results
