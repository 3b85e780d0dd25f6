"""What the frames of Lightning and torchmetrics say about a collective."""

from __future__ import annotations

import re

from ..format.frames import Frame, Stack
from ..model.purposes import Purpose
from .cures import Cures

# A Flight Recorder dump has stacks but no keys.
LOGGING_PURPOSES = (
    (r"/logger_connector/result\.py:", Purpose("log", "", "reducing a logged value")),
    (r"/torchmetrics/", Purpose("metric", "", "computing a metric")),
)
_SAVE = "save the checkpoint from every rank: Lightning itself decides which of them write"
PURPOSES = (
    (r"lightning.*:save_checkpoint$", Purpose("checkpoint", "save", "saving a checkpoint", _SAVE)),
    (r"lightning.*/fabric\.py:save$", Purpose("checkpoint", "save", "saving a checkpoint", _SAVE)),
    (r"/callbacks/model_checkpoint\.py:setup", Purpose("framework", "checkpoints", "setting up checkpoints")),
    (r"/callbacks/model_checkpoint\.py", Purpose("checkpoint", "choose", "agreeing on a checkpoint")),
    (r"/callbacks/early_stopping\.py", Purpose("framework", "early stopping", "deciding on early stopping")),
    (r"lightning.*:\w*sigterm\w*$", Purpose("framework", "step", "starting a training step")),
)
ERRORS = (
    (
        r"`training_step` by returning None",
        "return a loss on every rank: to skip a batch, return 0 times the sum of the parameters",
    ),
)
CURES = Cures(
    marker=r"(lightning/pytorch|pytorch_lightning)/",
    unused='pass strategy="ddp_find_unused_parameters_true", or DDPStrategy(find_unused_parameters=True)',
    unwrap="trainer.lightning_module",
    join="",
    agree="trainer.strategy.broadcast(flag), or reduce_boolean_decision(flag, all=False) if any rank may decide",
)
FABRIC_CURES = Cures(
    marker=r"lightning[/_]fabric/",
    unused="give Fabric strategy=DDPStrategy(find_unused_parameters=True)",
    unwrap="model.module",
    join="",
    agree="fabric.broadcast(flag)",
)
STOP_FLAGS = ("trainer.should_stop",)
HOOKS_AFTER_TRAINING = ("on_train_end", "on_fit_end", "teardown")
# One rank runs it while the others wait, for as long as a download takes.
DATA_PREPARATION = "prepare_data"


def loop_purpose(call: str) -> Purpose | None:
    found = re.search(r"lightning.*/(?:trainer|loops)/.*:_*(\w+)$", call)
    return Purpose("framework", found[1], f"in Lightning's {found[1]}") if found else None


def is_in_signal_handler(stack: Stack) -> bool:
    return any(frame.function == "_sigterm_notifier_fn" for frame in stack)


def starts_the_loop(frame: Frame) -> bool:
    return frame.function == "_run" and "lightning" in frame.file


def is_progress_bar(frame: Frame) -> bool:
    return "/callbacks/progress/" in frame.file
