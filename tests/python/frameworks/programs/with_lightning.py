"""Trains a small transformer under Lightning, with its sanity check, accumulation and metrics."""

import lightning
import torch
import torchmetrics
from planting import LEAN, LONG, Planted
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        attention = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.encoder = nn.Sequential(nn.Embedding(50, 16), attention, Planted())
        self.head = nn.Sequential(nn.Linear(16, 5))
        self.encoder[2].step = lambda: self.global_step if self.training else None
        self.f1 = torchmetrics.F1Score("multiclass", num_classes=5, average="macro")

    def logits(self, tokens):
        if LEAN and self.training:
            return self.head(checkpoint(self.encoder, tokens, use_reentrant=False).mean(1))
        return self.head(self.encoder(tokens).mean(1))

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self.logits(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        self.f1(self.logits(batch[0]), batch[1])
        self.log("f1", self.f1)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


torch.manual_seed(0)
data = TensorDataset(torch.randint(0, 50, (16, 6)), torch.randint(0, 3, (16,)))
trainer = lightning.Trainer(
    accelerator="cpu",
    max_epochs=15 if LONG else 2,
    accumulate_grad_batches=2,
    gradient_clip_val=1.0,
    precision="bf16-mixed" if LEAN else "32-true",
    callbacks=[lightning.pytorch.callbacks.EarlyStopping("f1", mode="max", patience=15)],
    logger=False,
)
batches = DataLoader(data, 4, num_workers=1, multiprocessing_context="fork")
trainer.fit(Lit(), batches, DataLoader(data, 4))
