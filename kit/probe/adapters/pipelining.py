"""Counts a pipeline schedule's steps, and notes which stages the rank runs."""

from __future__ import annotations

import sys
from typing import Any

from ...format.loops import PipelineEntry
from ..patching import Function, wrap_if_present
from ..recorder import Recorder
from ..training.lines import users_line
from .steps import OptimizerSteps


def watch_schedules(recorder: Recorder, steps: OptimizerSteps) -> None:
    @recorder.guarded
    def note(schedule: Any) -> None:
        stages = getattr(schedule, "_stages", None) or [getattr(schedule, "_stage", None)]
        trace, microbatches = recorder.trace, getattr(schedule, "_n_microbatches", 0)
        if trace and stages[0] is not None and not trace.table.is_full(PipelineEntry):
            numbers = tuple(int(stage.stage_index) for stage in stages)
            trace.table.add_once(PipelineEntry(numbers, int(stages[0].num_stages), int(microbatches), users_line()))

    begin = recorder.guarded(steps.forward)
    schedules = sys.modules.get("torch.distributed.pipelining.schedules")
    for name in ("PipelineScheduleSingle", "PipelineScheduleMulti"):

        @wrap_if_present(getattr(schedules, name, None), "__init__")
        def _make(initialize: Function, schedule: Any, *args: Any, **kwargs: Any) -> None:
            initialize(schedule, *args, **kwargs)
            note(schedule)

        @wrap_if_present(getattr(schedules, name, None), "step")
        def _step(step: Function, schedule: Any, /, *args: Any, **kwargs: Any) -> Any:
            if getattr(schedule, "_has_backward", True):  # It is off in eval(), and without a loss.
                begin()
            return step(schedule, *args, **kwargs)
