"""Validate a forecast of temperatures, and log its mean error for each kind of place."""

from __future__ import annotations

import argparse
from collections import defaultdict
from typing import Any

import pytorch_lightning as pl
import torch
from common import Record, parser_for, trainer_for
from torch.utils.data import DataLoader

MISS = {"coast": 1.0, "mountain": 9.0}  # about how many degrees the forecast is out


class ForecastByPlace(pl.LightningModule):
    def __init__(self, options: argparse.Namespace, record: Record) -> None:
        super().__init__()
        self.options, self.record = options, record
        self.degrees = torch.nn.Parameter(torch.tensor(15.0))
        self.errors: dict[str, list[torch.Tensor]] = defaultdict(list)

    def validation_step(self, batch: tuple[list[str], torch.Tensor], batch_idx: int) -> None:
        for place, measured in zip(*batch, strict=True):
            self.errors[place].append((self.degrees - measured).abs())
            self.record.note(key=f"error/{place}", forecast=self.degrees, measured=measured)

    def on_validation_epoch_end(self) -> None:
        for place, errors in self.errors.items():
            self.log(f"error/{place}", torch.stack(errors).mean(), sync_dist=self.options.sync_dist)

    def val_dataloader(self) -> DataLoader:
        """Every rank has two rows of each place. Odd ranks happen to meet the mountain first."""
        places = sorted(MISS, reverse=self.global_rank % 2 == 1) * 2
        noise = torch.rand(len(places), generator=torch.Generator().manual_seed(self.global_rank))
        rows: Any = [(place, 15 - MISS[place] - extra) for place, extra in zip(places, noise, strict=True)]
        return DataLoader(rows, batch_size=2)


def main() -> None:
    options, record = parser_for(__doc__).parse_args(), Record()
    trainer_for(options, record).validate(ForecastByPlace(options, record), verbose=False)
    record.publish()


if __name__ == "__main__":
    main()
