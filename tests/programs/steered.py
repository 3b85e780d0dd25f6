"""Lightning programs whose loops part: `steered.py NAME`. `cite` marks the guilty line."""

import sys

import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.data import DataLoader


class Base(L.LightningModule):
    rows = (8, 8)

    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(2, 1)

    def options(self):
        return {}

    def train_dataloader(self):
        return DataLoader(torch.arange(2.0 * self.rows[self.global_rank]).reshape(-1, 2) + self.global_rank)

    def val_dataloader(self):
        return DataLoader(torch.ones(2, 2))

    def training_step(self, batch, batch_idx):
        return self.net(batch).abs().mean()

    def validation_step(self, batch, batch_idx):
        self.log("val_mean", batch.mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


class StopsInAStep(Base):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.global_rank == 1 and batch_idx == 2:
            self.trainer.should_stop = True  # cite


class StopsTogether(Base):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.trainer.should_stop = self.trainer.strategy.broadcast(self.global_rank == 0 and batch_idx == 2)


class ValidatesAtOtherSteps(Base):
    rows = (8, 6)

    def options(self):
        return {"val_check_interval": 0.5}


class ValidatesAtOtherStepsAndLogsEach(ValidatesAtOtherSteps):
    def validation_step(self, batch, batch_idx):
        self.log("val_mean", batch.mean(), on_step=True, sync_dist=True)


class MonitorsAKeyOfOneRank(Base):
    def options(self):
        return {"callbacks": [EarlyStopping("worst", strict=False)]}

    def on_validation_epoch_end(self):
        if self.trainer.is_global_zero:
            self.log("worst", 1.0, rank_zero_only=True)  # cite


class SavesUnderADecorator(Base):
    @rank_zero_only
    def save(self):
        self.trainer.save_checkpoint("saved.ckpt")

    def on_train_epoch_end(self):
        self.save()  # cite


class BarReadsFirst(Base):
    def options(self):
        return {"enable_progress_bar": True}

    def training_step(self, batch, batch_idx):
        self.log("train_mean", batch.mean(), on_step=False, on_epoch=True, sync_dist=True)  # cite
        return super().training_step(batch, batch_idx)

    def on_train_epoch_end(self):
        self.all_gather(torch.ones(3))


class BarReadsFirstWithTheEdit(BarReadsFirst):
    def on_train_epoch_end(self):
        _ = self.trainer.callback_metrics
        super().on_train_epoch_end()


if __name__ == "__main__":
    module = globals()[sys.argv[1]]()
    ranks = {"accelerator": "cpu", "devices": 2, "strategy": "ddp_fork", "use_distributed_sampler": False}
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    L.Trainer(**{**ranks, **quiet, "max_epochs": 2, "num_sanity_val_steps": 0, **module.options()}).fit(module)
