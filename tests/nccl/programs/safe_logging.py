"""`safe_logging.py NAME` runs Lightning programs that need `--fix`. Each rank prints its result."""

import json
import os
import sys
import time

import lightning as L
import torch
import torch.distributed as dist
import torchmetrics
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


class Base(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
        self.seen = []

    def loss(self, batch):
        return self.net(batch).pow(2).mean()

    def value(self, number):
        """A tensor that the device computes. Making one from a number would wait for the stream."""
        return torch.full((), float(number), device=self.device)

    def read_late(self, name, view="callback_metrics"):
        """By then the other rank's stream is held by a collective that waits for this one."""
        if RANK == 0:
            time.sleep(0.05)
            self.seen.append(float(getattr(self.trainer, view)[name]))

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1 / 32)


class ReadsInStep(Base):
    """More reads than torch has streams in its pool."""

    def training_step(self, batch, batch_idx):
        self.log("x", self.value(10 * RANK + batch_idx), sync_dist=True)
        self.read_late("x")
        return self.loss(batch)


class ReadsBeforeACollective(Base):
    def validation_step(self, batch, batch_idx):
        self.log("x", self.value(10 * RANK + batch_idx), on_step=True, on_epoch=False, sync_dist=True)
        self.read_late("x", "logged_metrics")
        dist.all_reduce(self.value(1))


class LogsAfterBackward(Base):
    """Rank 1 logs the key only after a backward pass, which needs the reader."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        if RANK == 0:
            self.log("x", self.value(1), sync_dist=True)
        self.read_late("x")
        self.manual_backward(self.loss(batch))
        if RANK == 1:
            self.log("x", self.value(5), sync_dist=True)


class ReadsAMetric(Base):
    def __init__(self):
        super().__init__()
        self.total = torchmetrics.MeanAbsoluteError()

    def on_train_epoch_end(self):
        self.total.update(self.value(1 + 2 * RANK + self.current_epoch), self.value(0))
        self.log("x", self.total)
        self.read_late("x")
        self.total.reset()
        dist.all_reduce(self.value(1))


class Sharded(Base):
    """Logs in a different order on each rank, one key on the last rank only, and its real loss."""

    def __init__(self):
        super().__init__()
        self.error = torchmetrics.MeanAbsoluteError()
        self.losses = []

    def training_step(self, batch, batch_idx):
        both = {"on_step": True, "on_epoch": True, "sync_dist": True, "batch_size": 1 + RANK}
        for reduce in ("mean", "sum", "max")[:: -1 if RANK % 2 else 1]:
            self.log(reduce, self.value(RANK + 10 * batch_idx), reduce_fx=reduce, **both)
        if RANK == RANKS - 1:
            self.log("last", 7.0, **both)
        self.read_late("mean")
        loss = self.loss(batch + self.shard)
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        self.losses.append(loss.detach())
        self.error.update(self.value(RANK), self.value(0))
        self.log("error", self.error, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.loss(batch)
        self.log("rows", float(len(batch)), reduce_fx="sum", sync_dist=True)

    @property
    def shard(self):
        return RANK


class TensorParallel(Sharded):
    def configure_model(self):
        plan = {"0": ColwiseParallel(), "1": RowwiseParallel(use_local_output=False)}
        parallelize_module(self.net, self.device_mesh["tensor_parallel"], plan)
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        group = self.device_mesh["data_parallel"].get_group()
        self.log("distinct rows", float(len(batch)), reduce_fx="sum", sync_dist=True, sync_dist_group=group)

    @property
    def shard(self):
        return self.device_mesh["data_parallel"].get_local_rank()


def fit(model, batches, strategy="ddp", epochs=1):
    trainer = L.Trainer(
        accelerator="gpu",
        devices=RANKS,
        strategy=strategy,
        max_epochs=epochs,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        use_distributed_sampler=False,
    )
    data = DataLoader(torch.ones(2 * batches, 4), batch_size=2)
    trainer.fit(model, data, data if _validates(model) else None)
    return {"seen": model.seen, **{name: float(value) for name, value in trainer.callback_metrics.items()}}


def _validates(model):
    return type(model).validation_step is not L.LightningModule.validation_step


def reads():
    results = {
        "in a step": fit(ReadsInStep(), 40),
        "before a collective": fit(ReadsBeforeACollective(), 3),
        "after backward": fit(LogsAfterBackward(), 3),
        "metric": fit(ReadsAMetric(), 1, epochs=2),
    }
    return {**results, "contexts": [index for index in range(RANKS) if torch._C._cuda_hasPrimaryContext(index)]}


def sharded(model, strategy):
    results = fit(model, 2, strategy)
    losses = [loss.full_tensor() if hasattr(loss, "full_tensor") else loss for loss in model.losses]
    return {**results, "own losses": [float(loss) for loss in losses]}


PROGRAMS = {
    "reads": reads,
    "fsdp": lambda: sharded(Sharded(), FSDPStrategy(auto_wrap_policy={torch.nn.Linear})),
    "model-parallel": lambda: sharded(TensorParallel(), ModelParallelStrategy(2, RANKS // 2)),
}

if __name__ == "__main__":
    print("RESULT " + json.dumps(PROGRAMS[sys.argv[1]]()), flush=True)
