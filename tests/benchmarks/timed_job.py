"""A two-rank Lightning job that runs bursts of steps on request, and says how long each took. See turns.py."""

import os
import socket
import time

import lightning as L
import torch

LAYERS, WIDTH = int(os.environ["TIMED_LAYERS"]), int(os.environ["TIMED_WIDTH"])


class Model(L.LightningModule):
    """A step of one layer has six collectives: Lightning's broadcast, DDP's all-reduce, and two for each synced key."""

    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
        self.left = self.compute_ms = 0

    def on_train_start(self):
        self.line = socket.socket(socket.AF_UNIX)
        self.line.connect(os.environ["TIMED_SOCKET"])
        self.orders = self.line.makefile()
        self.began = time.perf_counter()

    def on_train_batch_start(self, batch, batch_idx):
        if not self.left:
            self.line.sendall(f"{time.perf_counter() - self.began}\n".encode())
            order = self.orders.readline()
            if not order:
                os._exit(0)
            self.left, self.compute_ms = map(int, order.split())
            self.began = time.perf_counter()
        self.left -= 1

    def training_step(self, batch, batch_idx):
        until = time.perf_counter() + self.compute_ms / 1000
        while time.perf_counter() < until:
            square @ square
        for layer in self.net:  # The skip keeps a deep model's gradients clear of slow, denormal numbers.
            batch = batch + 0.1 * layer(batch)
        loss = batch.pow(2).mean()
        self.log("loss", loss, sync_dist=True)
        self.log("peak", batch.max(), sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-4)


if __name__ == "__main__":
    torch.manual_seed(0)
    square, model = torch.ones(96, 96), Model()
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    trainer = L.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet)
    trainer.fit(model, torch.utils.data.DataLoader(torch.randn(3_200_000 // WIDTH, WIDTH), batch_size=4))
