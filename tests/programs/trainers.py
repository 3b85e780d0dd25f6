"""Lightning programs, healthy and faulty: `trainers.py NAME [STRATEGY]`. A diagnosis must cite a line marked `cite`."""

import hashlib
import signal
import sys
import time
from datetime import timedelta

from imports import never_collected

with never_collected():
    import lightning as L
    import torch
    from lightning.pytorch.callbacks import EarlyStopping
    from lightning.pytorch.strategies import DDPStrategy
    from torch.utils.data import DataLoader, IterableDataset
    from torchmetrics import MeanMetric, SumMetric


class Stream(IterableDataset):
    def __init__(self, *rows_by_rank):
        self.rows_by_rank = rows_by_rank

    def __iter__(self):
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        for index in range(self.rows_by_rank[rank]):
            yield torch.full((2,), 10.0 * rank + index)


class Base(L.LightningModule):
    train_rows, val_rows = (6, 6), (4, 4)

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Linear(2, 1)
        self.mean, self.sum = MeanMetric(), SumMetric()

    def options(self):
        return {}

    def train_dataloader(self):
        return DataLoader(Stream(*self.train_rows), batch_size=2)

    def val_dataloader(self):
        return DataLoader(Stream(*self.val_rows), batch_size=2)

    def training_step(self, batch, batch_idx):
        self.log("train_mean", batch.mean(), on_step=True, on_epoch=True, sync_dist=True)
        return self.net(batch).pow(2).mean()

    def validation_step(self, batch, batch_idx):
        self.mean.update(batch)
        self.sum.update(batch)
        self.log("val_mean", batch.mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)

    def on_fit_end(self):
        digest = hashlib.sha256(self.net.weight.detach().numpy().tobytes()).hexdigest()
        sys.stdout.write(f"\nweights {digest}\n")  # One write, since untraced ranks share a pipe.


class EveryKindOfValue(Base):
    def options(self):
        return {
            "val_check_interval": 2,
            "num_sanity_val_steps": 1,
            "callbacks": [EarlyStopping("top/dataloader_idx_0")],
        }

    def prepare_data(self):
        time.sleep(3)

    def val_dataloader(self):
        return [super().val_dataloader(), DataLoader(Stream(3, 3), batch_size=2)]

    def training_step(self, batch, batch_idx):
        self.log("half", (batch.mean() / 7).bfloat16(), on_epoch=True, sync_dist=True)
        self.log("double", batch.mean().double() / 7, on_epoch=True, sync_dist=True)
        self.log("rows", len(batch), on_epoch=True, reduce_fx="sum", sync_dist=True)
        self.log("not_a_number", float("nan") if self.global_rank else 1.0, on_epoch=True, sync_dist=True)
        self.log("local", float(self.global_rank), on_epoch=True)
        self.sum(batch)
        self.log("metric", self.sum, on_step=True, on_epoch=True)
        if self.global_rank == 0:
            self.log("alone", 1.0, rank_zero_only=True)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.log("top", batch.max(), on_step=True, on_epoch=True, reduce_fx="max", sync_dist=True)

    def on_validation_epoch_end(self):
        self.log("at_end", float(self.global_rank), sync_dist=True)


class ComputeOnOneRank(Base):
    """The other rank goes on to a logged value, which is not at fault."""

    def on_validation_epoch_end(self):
        if self.global_rank == 0:
            self.mean.compute()  # cite


class ReadOnOneRank(Base):
    def on_train_epoch_end(self):
        if self.global_rank == 0:
            print(self.trainer.callback_metrics)  # cite
        self.trainer.strategy.barrier()


class KeyMissingInTheMiddle(Base):
    def training_step(self, batch, batch_idx):
        for key in ("first", "rare", "last"):
            if key != "rare" or (self.global_rank, batch_idx) == (1, 1):
                self.log(key, 1.0, sync_dist=True)  # cite
        return self.net(batch).pow(2).mean()


class UnevenTraining(Base):
    train_rows = (6, 4)


class UnevenValidation(Base):
    val_rows = (2, 6)

    def validation_step(self, batch, batch_idx):
        self.log("val_mean", batch.mean(), on_step=True, on_epoch=False, sync_dist=True)  # cite


class LogPairedWithOwnCollective(Base):
    def training_step(self, batch, batch_idx):
        if self.global_rank == 0:
            self.log("size", 2.0, sync_dist=True)  # cite
        self.trainer.strategy.reduce(torch.tensor(100.0))
        if self.global_rank == 1:
            self.log("size", 2.0, sync_dist=True)
        return self.net(batch).pow(2).mean()


class MetricsInOppositeOrders(Base):
    def __init__(self):
        super().__init__()
        self.other = SumMetric()

    def on_validation_epoch_end(self):
        self.other.update(1000.0)
        for metric in [self.sum, self.other][:: 1 - 2 * self.global_rank]:
            metric.compute()  # cite


class OddRowCount(Base):
    val_rows = (4, 3)

    def validation_step(self, batch, batch_idx):
        self.log("val_mean", batch.mean(), sync_dist=True)  # cite


class ResetBeforeCompute(Base):
    def training_step(self, batch, batch_idx):
        self.sum.update(batch)
        self.log("total", self.sum, on_step=False, on_epoch=True)
        return super().training_step(batch, batch_idx)

    def on_train_epoch_end(self):
        self.sum.reset()  # cite


class SchedulerOnLocalValue(Base):
    def validation_step(self, batch, batch_idx):
        self.log("val_mean", batch.mean())  # cite

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val_mean"}


class UnevenWithAccumulation(Base):
    train_rows = (8, 6)

    def options(self):
        return {"accumulate_grad_batches": 2}

    def training_step(self, batch, batch_idx):
        return self.net(batch).pow(2).mean()


class UnevenValidationThatGathers(UnevenValidation):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.all_gather(batch)


class SkipsAKeyAndItsGradients(Base):
    def training_step(self, batch, batch_idx):
        if (self.global_rank, batch_idx) == (1, 1):
            return torch.zeros((), requires_grad=True)
        return super().training_step(batch, batch_idx)


class ExitsOnOneRank(Base):
    def on_validation_end(self):
        if self.global_rank == 1:
            sys.exit(0)  # cite


class ExitsInAStep(Base):
    status = 0

    def training_step(self, batch, batch_idx):
        if self.global_rank == 1 and batch_idx == 1:
            sys.exit(self.status)  # cite
        return self.net(batch).pow(2).mean()


class FailsWithAStatus(ExitsInAStep):
    status = 3

    def options(self):
        return {"strategy": "ddp"}


class KeyMissingInASpawnedSanityCheck(Base):
    def options(self):
        return {"strategy": "ddp_spawn", "num_sanity_val_steps": 2}

    def validation_step(self, batch, batch_idx):
        if self.global_rank == 1:
            self.log("rare", 1.0, sync_dist=True)  # cite


class SyncedOnOneRank(Base):
    def training_step(self, batch, batch_idx):
        self.log("size", 2.0, sync_dist=self.trainer.is_global_zero)  # cite
        return self.net(batch).pow(2).mean()


class StopsOnOneRank(Base):
    def on_train_epoch_end(self):
        self.trainer.should_stop = self.global_rank == 1

    def on_train_end(self):
        self.trainer.strategy.barrier()


class RaisesOnOneRank(Base):
    def on_train_epoch_end(self):
        if self.global_rank == 1:
            raise ValueError("no labels")  # cite


class RaisesOnASpawnedRank(RaisesOnOneRank):
    def options(self):
        return {"strategy": "ddp_spawn"}


class OutlastsTheTimeout(Base):
    """Lightning's handler for the launcher's SIGTERM issues a broadcast of its own."""

    def options(self):
        # It covers the connection to the store too, which can lose 5 s or 10 to a name server.
        return {"strategy": DDPStrategy(start_method="fork", timeout=timedelta(seconds=12))}

    def on_train_epoch_end(self):
        if self.global_rank == 1:
            time.sleep(100)  # cite


class GetsSigterm(Base):
    def training_step(self, batch, batch_idx):
        if self.global_rank == 1 and batch_idx == 2:
            signal.raise_signal(signal.SIGTERM)  # cite
        return self.net(batch).pow(2).mean()


class GetsSigtermWithItsOwnHandler(GetsSigterm):
    def on_train_start(self):
        signal.signal(signal.SIGTERM, lambda *_: None)


class WrittenForGpus(Base):
    def options(self):
        return {"accelerator": "gpu", "devices": [0, 1], "sync_batchnorm": True}


if __name__ == "__main__":
    module = globals()[sys.argv[1]]()
    options = {"accelerator": "cpu", "devices": 2, "strategy": sys.argv[2] if sys.argv[2:] else "ddp_fork"}
    quiet = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": False,
    }
    L.Trainer(**{**options, **quiet, "max_epochs": 2, "num_sanity_val_steps": 0, **module.options()}).fit(module)
