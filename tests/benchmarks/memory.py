"""What tracing adds to a rank's peak memory: `python -m tests.benchmarks.memory`.

The job trains in stages with the garbage collector off, so whatever the probe keeps of one stage adds to the next.
"""

import gc
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

MOST_ADDED = 0.02
STAGES, STAGE_MB = 3, 40
RINGS = (".calls", ".values", ".steps", ".weights")


def train():
    import lightning as L
    import torch

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(32, 32)

        def on_train_epoch_end(self):
            activations = torch.ones(STAGE_MB << 18)
            self.trainer.strategy.barrier()
            time.sleep(0.5 * (self.global_rank + 1))  # The probe looks at a rank that is quiet, or waits.
            self.trainer.strategy.barrier()
            self.log("activation", activations[0])

        def training_step(self, batch, batch_idx):
            loss = self.net(batch).pow(2).mean()
            self.log("loss", loss, on_epoch=True, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1e-3)

    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    trainer = L.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=STAGES, **quiet)
    gc.disable()
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(800, 32), batch_size=4))
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    mapped = sum(each.rss for each in psutil.Process().memory_maps() if each.path.endswith(RINGS))
    Path(f"peak-{trainer.global_rank}").write_text(str(peak - mapped))


def peak_mb(command):
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*command, __file__, "train"], cwd=folder, check=True, capture_output=True, timeout=300)
        return max(int(path.read_text()) for path in Path(folder).glob("peak-*")) / (1 << 20)


def main():
    from tests.support.jobs import RANKTRACE

    os.environ["OMP_NUM_THREADS"] = "1"
    plain, traced = peak_mb([sys.executable]), peak_mb([*RANKTRACE, "run"])
    added = traced / plain - 1
    print(f"peak memory: {plain:.1f} MB untraced, {traced:.1f} MB traced, {added:+.1%} (at most {MOST_ADDED:.0%})")
    return int(added > MOST_ADDED)


if __name__ == "__main__":
    sys.exit(train() if sys.argv[1:] else main())
