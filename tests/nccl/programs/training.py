"""Trains with dropout, buffers, an adaptive optimizer and synced logging, and prints a digest of the final state."""

import hashlib

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.ReLU(), nn.Linear(8, 4))
        self.error = MeanMetric()

    def training_step(self, batch, batch_idx):
        loss = (self.net(batch) - batch).square().mean()
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.error.update((self.net(batch) - batch).abs().mean())
        self.log("error", self.error)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def digest(model):
    return hashlib.sha256(b"".join(each.cpu().numpy().tobytes() for each in model.state_dict().values())).hexdigest()


if __name__ == "__main__":
    pl.seed_everything(0)
    model, rows = Model(), torch.randn(32, 4)
    print("\ninitial", digest(model))
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(accelerator="gpu", devices=2, strategy="ddp", max_epochs=2, **options)
    trainer.fit(model, DataLoader(rows, batch_size=4, shuffle=True), DataLoader(rows, batch_size=8))
    print(f"\nfinal {trainer.global_rank} {digest(model)}")
