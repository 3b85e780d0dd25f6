"""Imported by the fork server only. Whatever is done here once, no rank has to do again."""

import contextlib
import gc
import importlib
import logging
import os
import tempfile
import warnings


def warm_up():
    for name in ("torch._dynamo", "torch.distributed.run", "lightning"):
        with contextlib.suppress(ImportError):  # Older versions lack some.
            importlib.import_module(name)
    toys = importlib.import_module("tests.backend.toys")
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    toys.torch.set_num_threads(1)
    os.environ["TEST_RANKS"] = "1"
    with tempfile.TemporaryDirectory() as folder:  # Lightning imports and looks up much during its first fit.
        toys.fit(toys.Toy(), 1, default_root_dir=folder)


gc.disable()
warm_up()
gc.freeze()
gc.enable()
