"""Counts a pipeline schedule's steps, and notes which stages the rank runs."""

from __future__ import annotations

import sys
from typing import Any

from ...format.loops import PipelineEntry
from .. import inert
from ..patching import Function, wrap_if_present
from ..recorder import Recorder
from ..training.lines import users_line
from .steps import OptimizerSteps


def watch_schedules(recorder: Recorder, steps: OptimizerSteps) -> None:
    @recorder.guarded
    def note(schedule: Any) -> None:
        stages = inert.elements(inert.attribute(schedule, "_stages")) or [inert.attribute(schedule, "_stage")]
        trace, microbatches = recorder.trace, _count(schedule, "_n_microbatches")
        if trace and stages[0] is not None and not trace.table.is_full(PipelineEntry):
            numbers = tuple(_count(stage, "stage_index") for stage in stages)
            trace.table.add_once(PipelineEntry(numbers, _count(stages[0], "num_stages"), microbatches, users_line()))

    begin = recorder.guarded(steps.forward)
    schedules = sys.modules.get("torch.distributed.pipelining.schedules")
    for name in ("PipelineScheduleSingle", "PipelineScheduleMulti"):

        @wrap_if_present(getattr(schedules, name, None), "__init__")
        def _make(initialize: Function, schedule: Any, *args: Any, **kwargs: Any) -> None:
            initialize(schedule, *args, **kwargs)
            note(schedule)

        @wrap_if_present(getattr(schedules, name, None), "step")
        def _step(step: Function, schedule: Any, /, *args: Any, **kwargs: Any) -> Any:
            if inert.attribute(schedule, "_has_backward") is not False:  # It is off in eval(), and without a loss.
                begin()
            return step(schedule, *args, **kwargs)


def _count(owner: Any, name: str) -> int:
    return int(inert.number(inert.attribute(owner, name)) or 0)
