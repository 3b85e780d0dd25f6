"""What tracing costs a training step: `python -m tests.benchmarks.tracing_overhead`.

A traced and an untraced two-rank job are both alive, and take turns to run a short burst of steps while the other
sleeps. So each ratio compares the same few hundred milliseconds of the machine's life.
"""

import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# name, milliseconds of compute a step, steps a burst, bursts, most overhead allowed
WORKLOADS = [("toy step, six collectives", 0, 20, 200, 0.05), ("50 ms step", 45, 4, 200, 0.01)]


def train(path):
    import lightning as L
    import torch

    class Model(L.LightningModule):
        """A step has six collectives: Lightning's broadcast, DDP's all-reduce, and two for each synced key."""

        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(32, 32)
            self.left = self.compute_ms = 0

        def on_train_start(self):
            self.line = socket.socket(socket.AF_UNIX)
            self.line.connect(path)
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
            loss = self.net(batch).pow(2).mean()
            self.log("loss", loss, sync_dist=True)
            self.log("peak", batch.max(), sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1e-3)

    square = torch.ones(96, 96)
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    trainer = L.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(100_000, 32), batch_size=4))


class Job:
    def __init__(self, command, path):
        with socket.socket(socket.AF_UNIX) as server:
            server.bind(str(path))
            server.listen()
            server.settimeout(120)
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            self.process = subprocess.Popen([*command, __file__, str(path)], cwd=path.parent, **quiet)
            self.ranks = [server.accept()[0] for _ in range(2)]
        self.answers = [rank.makefile() for rank in self.ranks]
        for rank, answer in zip(self.ranks, self.answers, strict=True):
            rank.settimeout(120)
            answer.readline()

    def milliseconds_a_step(self, steps, compute_ms):
        for rank in self.ranks:
            rank.sendall(f"{steps} {compute_ms}\n".encode())
        return max([float(answer.readline()) for answer in self.answers]) / steps * 1000

    def end(self):
        for rank in self.ranks:
            rank.shutdown(socket.SHUT_RDWR)
        self.process.wait(60)


def main():
    from tests.jobs import RANKTRACE

    os.environ["OMP_NUM_THREADS"] = "1"
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        plain = Job([sys.executable], Path(folder, "plain"))
        traced = Job([*RANKTRACE, "run"], Path(folder, "traced"))
        for name, compute_ms, steps, bursts, allowed in WORKLOADS:
            times = {plain: [], traced: []}
            for burst in range(bursts + 2):
                for job in (plain, traced)[:: 1 - burst % 2 * 2]:
                    times[job].append(job.milliseconds_a_step(steps, compute_ms))
            ratios = [ours / theirs - 1 for ours, theirs in zip(times[traced][2:], times[plain][2:], strict=True)]
            low, overhead, high = statistics.quantiles(ratios, n=4)
            missed |= overhead > allowed
            print(
                f"{name}: {statistics.median(times[plain]):.2f} ms untraced, {statistics.median(times[traced]):.2f} ms "
                f"traced, overhead {overhead:.1%} (quartiles {low:.1%} to {high:.1%}; at most {allowed:.0%})"
            )
        plain.end()
        traced.end()
    return int(missed)


if __name__ == "__main__":
    sys.exit(train(sys.argv[1]) if sys.argv[1:] else main())
