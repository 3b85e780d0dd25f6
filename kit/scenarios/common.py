"""What the scenarios share: their options, their choice of hardware, and a record of what went in and came out."""

from __future__ import annotations

import argparse
import json
import warnings
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import Logger
from pytorch_lightning.strategies import DDPStrategy


class Record(Logger):
    """A logger that keeps its rows in memory, beside the raw inputs that the model notes on this rank."""

    name = "record"
    version = 0

    def __init__(self) -> None:
        super().__init__()
        self.inputs: list[dict[str, Any]] = []
        self.logged: list[dict[str, Any]] = []

    def note(self, **inputs: Any) -> None:
        self.inputs.append({name: item.tolist() if torch.is_tensor(item) else item for name, item in inputs.items()})

    def log_metrics(self, metrics: dict[str, float], step: int | None = None) -> None:
        self.logged.append({**metrics, "step": step})

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        pass

    def publish(self) -> None:
        """Printed, not saved, so that the record stays with the rank's output and no file is left behind."""
        print("\nRECORD " + json.dumps({"inputs": self.inputs, "logged": self.logged}), flush=True)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parser_for(description: str | None, **switches: str) -> argparse.ArgumentParser:
    """Each switch is on unless its --no-... form is given."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--devices", type=positive, default=2, help="number of ranks")
    switches = {"progress_bar": "show the progress bar", "sync_dist": "log with sync_dist=True", **switches}
    for name, meaning in switches.items():
        parser.add_argument(
            "--" + name.replace("_", "-"), action=argparse.BooleanOptionalAction, default=True, help=meaning
        )
    return parser


def trainer_for(options: argparse.Namespace, record: Record, epochs: int = 1, **ddp: Any) -> pl.Trainer:
    """A DDP Trainer on GPUs with NCCL if there is one for each rank, and otherwise on CPU with Gloo."""
    gpus = torch.cuda.device_count()
    on_gpus = gpus >= options.devices
    print(f"{options.devices} ranks, {gpus} GPUs: using {'GPUs with NCCL' if on_gpus else 'CPU with Gloo'}", flush=True)
    warnings.filterwarnings("ignore", ".*does not have many workers")
    torch.manual_seed(0)
    return pl.Trainer(
        accelerator="gpu" if on_gpus else "cpu",
        devices=options.devices,
        strategy=DDPStrategy(**ddp),
        max_epochs=epochs,
        logger=record,
        log_every_n_steps=1,
        enable_progress_bar=options.progress_bar,
        enable_checkpointing=False,
        enable_model_summary=False,
        # Each scenario deals its own rows to the ranks. Lightning 2 renamed the option.
        **{"replace_sampler_ddp" if pl.__version__.startswith("1.") else "use_distributed_sampler": False},  # type: ignore[arg-type]
    )
