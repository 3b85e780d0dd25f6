"""Train two tasks with manual optimization, and log the mean gradient at each output that had labels."""

from __future__ import annotations

import argparse
from typing import Any

import pytorch_lightning as pl
import torch
from common import Record, parser_for, positive, trainer_for
from torch import nn
from torch.utils.data import DataLoader

TASKS = ("depth", "pose")
STEPS, ROWS, OUTPUTS = 4, 3, 2


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(8, OUTPUTS)
        self.watched: list[torch.Tensor] = []

    def forward(self, features: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """The loss over the outputs that have labels in this batch. A missing label is NaN."""
        losses = []
        for output, target in zip(self.layer(features).T, targets.T, strict=True):
            if not target.isnan().any():
                output.retain_grad()
                self.watched.append(output)
                losses.append((output - target).square().mean())
        return torch.stack(losses).sum()

    def take_gradients(self) -> list[Any]:
        watched, self.watched = self.watched, []
        return [output.grad for output in watched]


class MultiTask(pl.LightningModule):
    def __init__(self, options: argparse.Namespace, record: Record) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.options, self.record = options, record
        self.encoder = nn.Sequential(nn.Linear(5, 8), nn.Tanh())
        self.decoders: Any = nn.ModuleDict({task: Decoder() for task in TASKS})

    def training_step(self, batch: list[dict[str, Any]], batch_idx: int) -> None:
        self.batch_idx = batch_idx
        optimizer: Any = self.optimizers()
        optimizer.zero_grad()
        for dataset in batch:
            features = self.encoder(dataset["inputs"])
            losses = [self.decoders[task](features, targets) for task, targets in dataset["targets"].items()]
            self.manual_backward(torch.stack(losses).sum())
        optimizer.step()
        scheduler: Any = self.lr_schedulers()
        scheduler.step()

    def on_after_backward(self) -> None:
        for task, decoder in self.decoders.items():
            for i, grad in enumerate(decoder.take_gradients()):
                key = f"task_grads/{task}_{i}"
                self.log(key, grad.mean(), on_epoch=True, sync_dist=self.options.sync_dist, batch_size=ROWS)
                self.record.note(key=key, epoch=self.current_epoch, batch=self.batch_idx, gradient=grad)

    def train_dataloader(self) -> list[DataLoader]:
        """One dataset with labels for both tasks, or a dataset for each task."""
        generator = torch.Generator().manual_seed(self.global_rank)
        targets = {task: torch.randn(STEPS * ROWS, OUTPUTS, generator=generator) for task in TASKS}
        if self.options.missing_labels and self.global_rank == 1:
            targets["pose"][ROWS : 2 * ROWS, -1] = float("nan")
        loaders = []
        for tasks in [TASKS] if self.options.datasets == 1 else [(task,) for task in TASKS]:
            rows: Any = [
                {"inputs": inputs, "targets": {task: targets[task][row] for task in tasks}}
                for row, inputs in enumerate(torch.randn(STEPS * ROWS, 5, generator=generator))
            ]
            loaders.append(DataLoader(rows, batch_size=ROWS))
        return loaders

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05)
        return [optimizer], [torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, STEPS * self.options.epochs)]


def main() -> None:
    parser = parser_for(__doc__, missing_labels="give rank 1 a second batch that has no labels for one output")
    parser.add_argument("--epochs", type=positive, default=1)
    parser.add_argument("--datasets", type=int, choices=(1, 2), default=1, help="a forward and backward pass for each")
    options, record = parser.parse_args(), Record()
    # A pass over one task's dataset leaves the other task's decoder unused.
    trainer = trainer_for(options, record, options.epochs, find_unused_parameters=options.datasets > 1)
    trainer.fit(MultiTask(options, record))
    record.publish()


if __name__ == "__main__":
    main()
