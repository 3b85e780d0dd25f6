"""A Lightning job for SLURM. It deadlocks if there is a file `hang`, and awaits a requeue if there is `requeue`."""

import os
import time
from pathlib import Path

import lightning as L
import torch

RESTART = os.environ.get("SLURM_RESTART_COUNT", "0")


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch, _):
        return self.layer(batch).square().mean()

    def on_train_epoch_start(self):
        print(f"start {RESTART} epoch {self.current_epoch}")

    def on_train_epoch_end(self):
        if os.path.exists("hang") and self.global_rank == 0:
            self.trainer.strategy.barrier()
        if os.path.exists("requeue") and (RESTART, self.current_epoch) == ("0", 1):
            Path(f"ready-{self.global_rank}").touch()
            while not self.trainer.received_sigterm:
                time.sleep(0.1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


torch.manual_seed(0)
model = Model()
trainer = L.Trainer(
    accelerator="cpu",
    strategy="ddp",
    num_nodes=int(os.environ["SLURM_NNODES"]),
    devices=int(os.environ["SLURM_NTASKS_PER_NODE"]),
    max_epochs=4,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(model, torch.utils.data.DataLoader(torch.rand(16, 2), batch_size=2))
if trainer.is_global_zero:
    Path("weights.txt").write_text(f"{trainer.global_step} {model.layer.weight.tolist()}")
