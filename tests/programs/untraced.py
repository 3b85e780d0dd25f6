"""Jobs to attach to, which ranktrace does not start: `untraced.py JOB...` forks each, so torch is imported once.

A job's first process writes its pid to JOB.pid, and a rank writes its own to JOB.RANK as it comes to its last line.
"""

import ctypes
import datetime
import multiprocessing
import os
import sys
import time
from pathlib import Path

from imports import never_collected

with never_collected():
    import pytorch_lightning as pl
    import torch
    import torch.distributed as dist
    from torch.nn.parallel import DistributedDataParallel
    from torch.utils.data import DataLoader, Dataset
    from torchmetrics import MeanSquaredError

PR_SET_PTRACER, ANYONE = 0x59616D61, ctypes.c_ulong(-1)
FOREVER_S = 600


def announce(name):
    ctypes.CDLL(None).prctl(PR_SET_PTRACER, ANYONE, 0, 0, 0)  # Where Yama lets only ancestors read a process.
    Path(f"{name}.tmp").write_text(str(os.getpid()))
    os.rename(f"{name}.tmp", name)


def join(job, rank, world):
    store, timeout = f"file://{Path(job).absolute()}.store", datetime.timedelta(seconds=FOREVER_S)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=world, timeout=timeout)


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.error = torch.nn.Linear(1, 1), MeanSquaredError()

    def training_step(self, batch):
        self.log("it's loss", batch.mean(), on_step=False, on_epoch=True, sync_dist=True)
        self.error.update(batch, batch)
        return self.net(batch).sum()

    def on_train_epoch_end(self):
        password = "hunter" + str(2 + self.current_epoch)  # noqa: F841
        announce(f"lightning.{self.global_rank}")
        if self.global_rank == 0:
            print(self.trainer.callback_metrics)
        self.error.compute()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def lightning():
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="ddp_fork", max_epochs=1, **quiet)
    trainer.fit(Model(), DataLoader(torch.ones(4, 1)))


class StuckRows(Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        announce("plain.worker")
        time.sleep(FOREVER_S)  # a row that never comes


def plain_rank(index):
    join("plain", index, 4)
    model = DistributedDataParallel(torch.nn.Linear(1, 1))
    rows = DataLoader(StuckRows(), num_workers=1) if index == 2 else [torch.ones(1)]
    loss = model(torch.ones(1)).sum()
    announce(f"plain.{index}")
    if index == 3:
        dist.recv(torch.ones(1), 2)
    for _ in rows:
        loss.backward()


def plain():
    torch.multiprocessing.start_processes(plain_rank, nprocs=4, start_method="fork")


def late_rank(rank):
    announce(f"late.{rank}")
    while rank == 0:
        time.sleep(0.1)  # polls for ever
    join("late", rank, 2)


def late():
    ranks = [multiprocessing.get_context("fork").Process(target=late_rank, args=(rank,)) for rank in (1, 0)]
    for each in ranks:
        each.start()
    ranks[0].join()


def train(job, rank, is_over):
    """After its steps it keeps meeting, nearly always on one line, and with no local that changes."""
    join(job, rank, 2)
    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    announce(f"{job}.{rank}")
    for step in range(20):
        optimizer.zero_grad()
        model(torch.arange(4.0) + step + rank).sin().sum().backward()
        optimizer.step()
        while step == 10 and not all_agree(is_over):
            pass
    Path(f"{job}.result{rank}").write_text(repr(model.module.weight.tolist()))
    while not Path(f"{job}.result{1 - rank}").exists():
        time.sleep(0.05)
    os._exit(0)  # Now and then torch deadlocks as it frees a DDP module and its Gloo group.


def all_agree(is_over):
    if dist.get_rank() == 0:
        time.sleep(0.2)
    votes = torch.tensor(int(is_over()))
    dist.all_reduce(votes)
    return votes == 2


def healthy(job="healthy", is_over=Path("healthy.finish").exists):
    torch.multiprocessing.start_processes(lambda rank: train(job, rank, is_over), nprocs=2, start_method="fork")
    announce(f"{job}.done")


def undisturbed():
    healthy("undisturbed", lambda: True)


def run(job):
    announce(f"{job}.pid")
    globals()[job]()


if __name__ == "__main__":
    for name in sys.argv[1:]:
        multiprocessing.get_context("fork").Process(target=run, args=(name,)).start()
    announce("host.pid")
