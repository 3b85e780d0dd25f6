"""Train a classifier. Log the epoch's loss, and an accuracy worked out from a confusion matrix when the epoch ends."""

from __future__ import annotations

import argparse

import pytorch_lightning as pl
import torch
from common import Record, parser_for, positive, trainer_for
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import BinaryConfusionMatrix


class Classifier(pl.LightningModule):
    def __init__(self, options: argparse.Namespace, record: Record) -> None:
        super().__init__()
        self.options, self.record = options, record
        self.net = torch.nn.Linear(4, 1)
        self.confusion = BinaryConfusionMatrix()

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        features, labels = batch
        logits = self.net(features).squeeze(1)
        loss = binary_cross_entropy_with_logits(logits, labels.float())
        if self.options.epoch_loss:
            self.log("train_loss", loss, on_step=False, on_epoch=True, sync_dist=self.options.sync_dist)
        self.confusion.update((logits > 0).long(), labels)
        self.record.note(epoch=self.current_epoch, logits=logits, labels=labels)
        return loss

    def on_train_epoch_end(self) -> None:
        matrix = self.confusion.compute()
        self.confusion.reset()
        self.log("accuracy", matrix.trace() / matrix.sum(), sync_dist=self.options.sync_dist)

    def train_dataloader(self) -> DataLoader:
        features = torch.randn(14, 4, generator=torch.Generator().manual_seed(self.global_rank))
        # The last batch is short, so an epoch mean is right only if batches are weighted by their rows.
        return DataLoader(TensorDataset(features, (features.sum(dim=1) > 0).long()), batch_size=4)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.3)


def main() -> None:
    parser = parser_for(__doc__, epoch_loss="log the epoch's mean loss")
    parser.add_argument("--epochs", type=positive, default=3)
    options, record = parser.parse_args(), Record()
    trainer = trainer_for(options, record, options.epochs)
    trainer.fit(Classifier(options, record))
    record.publish()


if __name__ == "__main__":
    main()
