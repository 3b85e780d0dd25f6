"""Imported by the fork server only. Whatever is done here once, no rank has to do again."""

import gc
import logging
import tempfile
import warnings

gc.disable()

import lightning  # noqa: E402, F401
import pytorch_lightning as pl  # noqa: E402
import torch._dynamo  # noqa: E402
import torch.distributed.run  # noqa: E402

from tests.backend import toys  # noqa: E402

logging.disable(logging.INFO)
warnings.simplefilter("ignore")
torch.set_num_threads(1)
with tempfile.TemporaryDirectory() as folder:  # Lightning imports and looks up much during its first fit.
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    options["enable_model_summary"] = False
    pl.Trainer(accelerator="cpu", devices=1, max_steps=1, default_root_dir=folder, **options).fit(
        toys.Toy(), toys.batches(1)
    )
gc.freeze()
gc.enable()
