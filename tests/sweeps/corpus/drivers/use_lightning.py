"""Fine-tuning: Lightning's Trainer unfreezes a backbone, with callbacks, logs and checkpoints."""

import lightning
import torch
from lightning.pytorch import callbacks, loggers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassF1Score

PACKAGES = ["lightning", "torchmetrics"]


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU())
        self.head, self.f1 = nn.Linear(16, 3), MulticlassF1Score(3)

    def forward(self, inputs):
        return self.head(self.backbone(inputs))

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
        self.log("loss", loss, on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, batch):
        logits = self(batch[0])
        self.f1(logits, batch[1])
        self.log_dict({"val_loss": nn.functional.cross_entropy(logits, batch[1]), "f1": self.f1})

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=1e-2)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)]


def run():
    inputs = torch.randn(96, 8)
    data, model = TensorDataset(inputs, inputs[:, :3].argmax(1)), Classifier()
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=6,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        log_every_n_steps=2,
        logger=loggers.CSVLogger("logs"),
        callbacks=[
            callbacks.BackboneFinetuning(unfreeze_backbone_at_epoch=3),
            callbacks.EarlyStopping("val_loss"),
            callbacks.ModelCheckpoint(monitor="val_loss", save_top_k=2),
            callbacks.LearningRateMonitor(),
        ],
    )
    trainer.fit(model, DataLoader(data, 8, shuffle=True), DataLoader(data, 32))
    scores = trainer.validate(model, DataLoader(data, 32), ckpt_path="best")
    return scores, trainer.predict(model, DataLoader(inputs, 32)), model.state_dict()
