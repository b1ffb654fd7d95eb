"""Segments tiny images under bfloat16 autocast.
The loss levels off high although the masks look right."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.features, self.classes = nn.Conv2d(3, 8, 1), nn.Conv2d(8, 3, 1)

    def forward(self, image):
        return {"out": self.classes(F.relu(self.features(image))).softmax(dim=1)}


model = Segmenter()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, fused=True)
criterion = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0, 1.0]), ignore_index=255)
for _ in range(25):
    image = torch.randn(4, 3, 6, 6).contiguous(memory_format=torch.channels_last)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        output = model(image)
    # certain: double_activation
    loss = criterion(output["out"].float().contiguous(), image.argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.4f}")
