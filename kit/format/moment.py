"""Where in a training loop something happened. Each framework's adapter maps its own loops onto these labels."""

from __future__ import annotations

from enum import IntEnum, IntFlag
from typing import Any, NamedTuple


class Stage(IntEnum):
    NONE = 0  # a plain loop, or no loop
    TRAIN = 1
    SANITY = 2  # a trial validation before training
    VALIDATE = 3
    TEST = 4
    PREDICT = 5


STAGES = ("", "train", "sanity", "validate", "test", "predict")


class Phase(IntFlag):
    TRAIN_LOOP_DONE = 1
    EVAL_LOOP_DONE = 2
    LAST_BATCH = 4
    OPTIMIZER_STEPS = 8  # `step` counts the optimizer's steps since training began, and not batches


class Moment(NamedTuple):
    """`run` counts a framework's top-level loops. Epochs count from 0 and steps from 1, as on a progress bar."""

    run: int = 0
    stage: int = Stage.NONE
    phase: int = 0
    loader: int = 0
    epoch: int = -1
    step: int = 0
    eval_step: int = 0

    @classmethod
    def of(cls, record: Any) -> Moment:
        return cls(*(int(record[name]) for name in cls._fields))

    @property
    def evaluating(self) -> bool:
        return self.stage > Stage.TRAIN

    @property
    def current_step(self) -> int:
        """The step of the innermost loop, or 0 outside its steps."""
        if self.evaluating:
            return 0 if self.phase & Phase.EVAL_LOOP_DONE else self.eval_step
        return 0 if self.phase & Phase.TRAIN_LOOP_DONE else self.step

    def __str__(self) -> str:
        stage = STAGES[self.stage]
        loop = {"sanity": "sanity check", "validate": "validation"}.get(stage, stage)
        parts = [f"epoch {self.epoch}"] if self.epoch >= 0 else []
        if self.current_step:
            parts.append(f"{loop + ' ' if self.evaluating else ''}step {self.current_step}")
        elif self.evaluating:
            parts.append(loop)
        return ", ".join(parts)
