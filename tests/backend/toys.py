"""Small parts that the backend's test programs share. They run on every supported Lightning."""

import os
import sys
import time
import traceback
from datetime import timedelta

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import Logger
from pytorch_lightning.strategies import DDPStrategy
from torch.utils.data import DataLoader, IterableDataset

from kit.backend.callback import SafeLogging
from kit.backend.transport import connection

LEGACY = pl.__version__.startswith("1.")
needs_lightning_2 = pytest.mark.skipif(LEGACY, reason="Lightning 1.7 cannot run this program")


def rank():
    return int(os.environ["LOCAL_RANK"])


def size():
    return int(os.environ["TEST_RANKS"])


both_transports = pytest.mark.parametrize("transport", ["one node", "two nodes"])


def over(transport, function, *args):
    """`function(*args)`. On two nodes the last rank has an address of its own, so three ranks meet in three hops."""
    with pytest.MonkeyPatch.context() as patch:
        if transport == "two nodes":
            patch.setattr(connection, "own_address", lambda _: "127.0.0.2" if rank() == size() - 1 else "127.0.0.1")
        return function(*args)


def join_group(address="env://"):
    """Make the process group before Lightning does, which would give it the strategy's timeout."""
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo", address, rank=rank(), world_size=size())


def wait_for_file(name):
    while not os.path.exists(name):
        time.sleep(0.02)


def threads_left():
    """The backend's threads that are still there once every rank has had time to leave its run."""
    deadline = time.monotonic() + 20
    while (threads := answering_threads()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return threads


def answering_threads():
    stacks = {ident: traceback.extract_stack(frame) for ident, frame in sys._current_frames().items()}
    return [ident for ident, stack in stacks.items() if stack[0].filename.endswith("transport/messages.py")]


def floats(metrics):
    return {name: float(value) for name, value in metrics.items()}


def batches(count, rows=2):
    return DataLoader(torch.ones(count * rows, 2), batch_size=rows)


class Stream(IterableDataset):
    """Batches whose number Lightning cannot know in advance."""

    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(torch.ones(self.count, 2, 2))


def streamed(count):
    return DataLoader(Stream(count), batch_size=None)


class Rows(Logger):
    """Keeps what it is given, on every rank."""

    name, version = "rows", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, dict(metrics)))

    def log_hyperparams(self, *args, **kwargs):
        pass


class Toy(pl.LightningModule):
    """Calls `hooks[name](module)` in each hook that is given, with `batch_idx` and `dataloader_idx` set."""

    def __init__(self, **hooks):
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Linear(2, 1)
        self.hooks = hooks
        self.seen = []
        self.batch_idx = self.dataloader_idx = 0
        self.allow_zero_length_dataloader_with_multiple_devices = True

    def call(self, hook):
        if hook in self.hooks:
            self.hooks[hook](self)

    def read(self, name, view="callback_metrics"):
        value = getattr(self.trainer, view).get(name)
        self.seen.append(None if value is None else float(value))

    def training_step(self, batch, batch_idx):
        self.batch_idx = batch_idx
        self.call("training_step")
        return self.net(batch + self.global_rank).pow(2).mean()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.batch_idx, self.dataloader_idx = batch_idx, dataloader_idx
        self.call("validation_step")

    def on_after_backward(self):
        self.call("on_after_backward")

    def on_train_epoch_end(self):
        self.call("on_train_epoch_end")

    def on_validation_epoch_end(self):
        self.call("on_validation_epoch_end")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def trainer(fixed=True, callbacks=(), timeout=60, **options):
    defaults = {
        "accelerator": "cpu",
        "devices": size(),
        "max_epochs": 1,
        "logger": False,
        "log_every_n_steps": 1,
        "num_sanity_val_steps": 0,
        "enable_checkpointing": any(isinstance(callback, pl.callbacks.ModelCheckpoint) for callback in callbacks),
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "replace_sampler_ddp" if LEGACY else "use_distributed_sampler": False,
    }
    if options.get("devices", size()) > 1:
        defaults["strategy"] = DDPStrategy(timeout=timedelta(seconds=timeout))
    return pl.Trainer(callbacks=[*callbacks, *([SafeLogging()] if fixed else [])], **{**defaults, **options})


def fit(model, train=2, validation=None, **options):
    """Fit on `train` batches, and return the Trainer."""
    fitted = trainer(limit_val_batches=0 if validation is None else 1.0, **options)
    fitted.fit(model, batches(train), validation)
    return fitted


def error_of(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except Exception as error:
        return type(error).__name__, str(error)
    return None
