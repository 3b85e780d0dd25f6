"""Time whole training steps of a toy model on two CPU ranks, with stock logging and with the fixed backend.

    python logging_cost.py OUT.json [--keys 1 10 100] [--variants ...] [--steps 30] [--rounds 3]

Every key is a tensor logged on step and on epoch. Each round fits once for each key count and variant, so that
a change in the machine's load falls on all variants alike. RANKTRACE_FIX switches the backend for each Trainer.

    stock_sync    stock Lightning, sync_dist=True       fixed_sync    the backend, sync_dist=True
    stock_local   stock Lightning, sync_dist=False      fixed_local   the backend, sync_dist=False

Rank 0 writes OUT.json. `ms_per_step` is the median of `rounds_ms`, and each of those is a round's median step:

    {"ranks": 2, "steps": 30, "rounds": 3, "torch": "2.13.0", "lightning": "2.6.6",
     "results": [{"keys": 1, "variant": "stock_sync", "ms_per_step": 5.4, "rounds_ms": [5.3, 5.4, 5.6]}, ...]}
"""

from __future__ import annotations

import argparse
import json
import logging
import os
import statistics
import time
import warnings
from itertools import pairwise
from pathlib import Path

import lightning as L
import torch
from torch.utils.data import DataLoader

VARIANTS = ("stock_sync", "stock_local", "fixed_sync", "fixed_local")
WARM_UP_STEPS = 3


class Toy(L.LightningModule):
    def __init__(self, keys: int, sync_dist: bool) -> None:
        super().__init__()
        self.net = torch.nn.Linear(32, 32)
        self.names = [f"key_{number}" for number in range(keys)]
        self.sync_dist = sync_dist
        self.starts: list[float] = []

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        self.starts.append(time.perf_counter())
        loss = self.net(batch).pow(2).mean()
        for name in self.names:
            self.log(name, loss, on_step=True, on_epoch=True, sync_dist=self.sync_dist)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


def median_step_ms(variant: str, keys: int, steps: int, ranks: int) -> float:
    fixed = variant.startswith("fixed")
    os.environ["RANKTRACE_FIX"] = str(int(fixed))
    trainer = L.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy="ddp",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
    )
    model = Toy(keys, sync_dist=variant.endswith("sync"))
    trainer.fit(model, DataLoader(list(torch.randn(4 * (WARM_UP_STEPS + steps + 1), 32)), batch_size=4))  # type: ignore[arg-type]
    if fixed != any(type(callback).__name__ == "SafeLogging" for callback in trainer.callbacks):  # type: ignore[attr-defined]
        raise RuntimeError("RANKTRACE_FIX did not switch the backend. Install ranktrace, and run this without --fix.")
    return 1000 * statistics.median(end - start for start, end in pairwise(model.starts[WARM_UP_STEPS:]))


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="the JSON file to write")
    parser.add_argument("--keys", type=int, nargs="+", default=[1, 10, 100], help="numbers of keys to log")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--steps", type=positive, default=30, help="timed steps in each fit")
    parser.add_argument("--rounds", type=positive, default=3, help="fits of each key count and variant")
    parser.add_argument("--ranks", type=positive, default=2)
    args = parser.parse_args()

    torch.set_num_threads(1)
    warnings.filterwarnings("ignore")
    logging.disable(logging.INFO)
    times: dict[tuple[int, str], list[float]] = {(keys, variant): [] for keys in args.keys for variant in args.variants}
    for _ in range(args.rounds):
        for (keys, variant), of_rounds in times.items():
            of_rounds.append(median_step_ms(variant, keys, args.steps, args.ranks))

    if torch.distributed.get_rank() == 0:
        results = [
            {"keys": keys, "variant": variant, "ms_per_step": statistics.median(of_rounds), "rounds_ms": of_rounds}
            for (keys, variant), of_rounds in times.items()
        ]
        setting = {"ranks": args.ranks, "steps": args.steps, "rounds": args.rounds}
        versions = {"torch": torch.__version__, "lightning": L.__version__}
        args.out.parent.mkdir(parents=True, exist_ok=True)
        args.out.write_text(json.dumps({**setting, **versions, "results": results}, indent=1))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
