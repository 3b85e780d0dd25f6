"""Notes what can send one rank's Trainer another way than the others': its flags, and its plan for validation."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from ...format.loops import FlagEntry, ValidationPlanEntry
from .. import inert, inert_torch, stacks
from ..patching import Function, wrap_if_present
from ..recorder import Recorder
from .lightning_setup import find


class WatchedFlag:
    """Sees an attribute being set. Having no `__get__`, it leaves reads to the instance's dictionary."""

    def __init__(self, recorder: Recorder, owner_name: str, name: str) -> None:
        self._recorder, self._name, self._shown = recorder, name, f"{owner_name}.{name}"

    def __set__(self, owner: Any, value: Any) -> None:
        inert.attributes(owner)[self._name] = value
        if value is not False:
            self._recorder.guarded(self._note)(value, sys._getframe(1))

    def _note(self, value: Any, caller: FrameType) -> None:
        # A framework raises its own flags on all ranks together.
        trace = self._recorder.trace
        if (
            trace
            and stacks.is_users(caller.f_code)
            and not trace.table.is_full(FlagEntry)
            and inert_torch.number(value)
        ):
            line = stacks.stack_of([caller])[0]
            trace.table.add(FlagEntry(self._shown, line, self._recorder.moment, trace.writer.calls.count))


def watch_lightning_steering(package: str, recorder: Recorder) -> None:
    try:
        trainer_class = find(package, "trainer.trainer:Trainer")
        fit_loop = find(package, "loops.fit_loop:_FitLoop", "loops.fit_loop:FitLoop")
    except AttributeError:  # The main adapter says what this version hides.
        return
    if not hasattr(trainer_class, "should_stop"):
        trainer_class.should_stop = WatchedFlag(recorder, "trainer", "should_stop")

    @recorder.guarded
    def note_plan(trainer: Any) -> None:
        in_lightning_1 = inert.attribute(trainer, "num_training_batches")
        plan = (
            inert.attribute(trainer, "fit_loop.max_batches", in_lightning_1),
            inert.attribute(trainer, "val_check_batch"),
        )
        trace = recorder.trace
        # Each is infinite for a loader without a length.
        if trace and type(plan[0]) is int and type(plan[1]) is int and not trace.table.is_full(ValidationPlanEntry):
            trace.table.add_once(ValidationPlanEntry(recorder.moment.run, plan[0], plan[1]))

    @wrap_if_present(fit_loop, "on_advance_start")
    def _(begin_epoch: Function, loop: Any, *args: Any, **kwargs: Any) -> Any:
        result = begin_epoch(loop, *args, **kwargs)
        note_plan(loop.trainer)
        return result
