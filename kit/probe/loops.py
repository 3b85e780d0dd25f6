"""Keeps the recorder's moment in step with a Trainer's loops."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from . import layout
from .recorder import Recorder


class Loops:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._distributed_runs = 0
        self._last_evaluation: tuple[int, ...] = layout.NO_MOMENT

    @contextmanager
    def run(self, world: int) -> Iterator[None]:
        """One fit, validate, test or predict. One-device runs get number 0, since other ranks need not make them."""
        recorder = self._recorder
        outer = recorder.moment
        self._distributed_runs += world > 1
        number = min(self._distributed_runs, 0xFFFF) if world > 1 else 0
        recorder.moment = (number, *layout.NO_MOMENT[1:])
        try:
            yield
        finally:
            recorder.moment = outer

    def begin_epoch(self, epoch: int) -> None:
        self._recorder.moment = (self._recorder.moment[0], layout.TRAIN, 0, 0, epoch, 0, 0)

    def train_step(self, step: int, loop_done: bool = False) -> None:
        run, _, _, _, epoch, _, _ = self._recorder.moment
        self._recorder.moment = (run, layout.TRAIN, layout.TRAIN_LOOP_DONE if loop_done else 0, 0, epoch, step, 0)

    def last_batch(self) -> None:
        run, stage, phase, *rest = self._recorder.moment
        self._recorder.moment = (run, stage, phase | layout.LAST_BATCH, *rest)

    @contextmanager
    def evaluation(self, stage: int, after_last_batch: bool) -> Iterator[None]:
        recorder = self._recorder
        run, _, _, _, epoch, step, _ = outer = recorder.moment
        recorder.moment = (run, stage, layout.TRAIN_LOOP_DONE if after_last_batch else 0, 0, epoch, step, 0)
        yield  # An exception leaves the moment as it is, to say where it was raised.
        self._last_evaluation, recorder.moment = recorder.moment, outer

    def evaluation_step(self, loader: int, step: int) -> None:
        run, stage, phase, _, epoch, train_step, _ = self._recorder.moment
        self._recorder.moment = (run, stage, phase & ~layout.EVAL_LOOP_DONE, min(loader, 255), epoch, train_step, step)

    def end_evaluation_steps(self) -> None:
        run, stage, phase, *rest = self._recorder.moment
        self._recorder.moment = (run, stage, phase | layout.EVAL_LOOP_DONE, *rest)

    @property
    def steps_are_over(self) -> bool:
        _, stage, phase, *_ = self._recorder.moment
        return bool(phase & (layout.EVAL_LOOP_DONE if stage > layout.TRAIN else layout.TRAIN_LOOP_DONE))

    def moment_of(self, hook: str, batch: int | None) -> tuple[int, ...]:
        """The moment that a value belongs to, when the fixed backend reports it after its hook is over."""
        moment = self._recorder.moment
        evaluating = moment[1] > layout.TRAIN
        if "validation" in hook or "test" in hook:
            moment, evaluating = moment if evaluating else self._last_evaluation, True
        elif evaluating and "transfer" not in hook:
            moment, evaluating = (moment[0], layout.TRAIN, 0, 0, moment[4], moment[5], 0), False
        if batch is None:
            return moment
        run, stage, _, loader, epoch, step, _ = moment
        return (run, stage, 0, loader, epoch, *((step, batch + 1) if evaluating else (batch + 1, 0)))
