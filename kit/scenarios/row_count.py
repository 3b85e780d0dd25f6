"""Validate a forecast of temperatures on a set of rows that does not divide evenly among the ranks."""

from __future__ import annotations

import argparse
from typing import Any

import pytorch_lightning as pl
import torch
from common import Record, parser_for, trainer_for
from torch.utils.data import DataLoader


class Forecast(pl.LightningModule):
    def __init__(self, options: argparse.Namespace, record: Record) -> None:
        super().__init__()
        self.options, self.record = options, record
        self.degrees = torch.nn.Parameter(torch.tensor(15.0))

    def validation_step(self, measured: torch.Tensor, batch_idx: int) -> None:
        error = (self.degrees - measured).abs().mean()
        self.log("error", error, batch_size=len(measured), sync_dist=self.options.sync_dist)
        for row in measured:
            self.record.note(key="error", forecast=self.degrees, measured=row)

    def val_dataloader(self) -> DataLoader:
        """Three rows for each rank but the last, which has two. No row is repeated to even them out."""
        ranks = self.trainer.world_size
        rows: Any = (12 - torch.linspace(0, 1, 3 * ranks - 1).square())[self.global_rank :: ranks]
        return DataLoader(rows, batch_size=3)


def main() -> None:
    options, record = parser_for(__doc__).parse_args(), Record()
    trainer_for(options, record).validate(Forecast(options, record), verbose=False)
    record.publish()


if __name__ == "__main__":
    main()
