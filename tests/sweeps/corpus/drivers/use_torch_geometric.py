"""Graphs: PyTorch Geometric's classification of batched graphs, and a link autoencoder."""

import torch
from torch_geometric import nn as gnn
from torch_geometric import transforms
from torch_geometric.datasets import FakeDataset
from torch_geometric.loader import DataLoader

PACKAGES = ["torch-geometric", "scikit-learn"]


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = gnn.GCNConv(-1, 16), gnn.BatchNorm(16)
        self.second, self.pool = gnn.GATConv(16, 8, heads=2, dropout=0.2), gnn.TopKPooling(16, 0.8)
        self.third = gnn.SAGEConv(16, 3, aggr=["mean", "max", "std"])

    def forward(self, x, edges, batch):
        x = self.second(self.norm(self.first(x, edges)).relu(), edges)
        x, edges, _, batch, _, _ = self.pool(x, edges, batch=batch)
        return gnn.global_mean_pool(self.third(x, edges), batch)


def run():
    graphs = FakeDataset(24, avg_num_nodes=14, avg_degree=3, num_channels=8, num_classes=3)
    model = Classifier()
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4), []
    for _ in range(5):
        for data in DataLoader(graphs, batch_size=4, shuffle=True):
            optimizer.zero_grad()
            logits = model(data.x, data.edge_index, data.batch)
            loss = torch.nn.functional.cross_entropy(logits, data.y)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())

    graph = FakeDataset(avg_num_nodes=60, avg_degree=3, num_channels=8)[0]
    split = transforms.RandomLinkSplit(is_undirected=True, split_labels=True)
    training, _, test = split(graph)
    links = gnn.GAE(gnn.GCN(8, 16, num_layers=2, add_self_loops=False))
    optimizer = torch.optim.Adam(links.parameters(), lr=0.01)
    for _ in range(25):
        optimizer.zero_grad()
        codes = links.encode(training.x, training.edge_index)
        loss = links.recon_loss(codes, training.pos_edge_label_index)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    with torch.no_grad():
        codes = links.eval().encode(test.x, test.edge_index)
        scores = links.test(codes, test.pos_edge_label_index, test.neg_edge_label_index)
    return losses, scores, model.state_dict(), links.state_dict()
