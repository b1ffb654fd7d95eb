"""A DataLoader's workers normalise clips, one of which is silent.

The arguments are how the workers start, and how their clips reach the model.
"""

import sys

import torch
from torch.utils.data import DataLoader, Dataset


class Clips(Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        clip = torch.linspace(-1, index, 16) * (index != 13)
        unused = torch.full([16], -1.0).sqrt()
        return clip / clip.abs().max(), unused  # the fault


if __name__ == "__main__":
    start, way = sys.argv[1:]
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    size = None if way == "unbatched" else 4
    for clips, _ in DataLoader(Clips(), size, num_workers=2, multiprocessing_context=start):
        model(clips[..., :8] if way == "sliced" else clips.view(-1, 8)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
