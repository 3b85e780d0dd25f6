"""Chooses the modules of a run that are worth drawing."""

from __future__ import annotations

import math
from functools import cached_property
from typing import get_args

from ...diagnose.evidence import Evidence
from ...diagnose.training.drift import compare_weights
from ...diagnosis import Diagnosis
from ...verdict.kinds import Picture
from .batch_chart import draw_batches
from .chart import Chart
from .drift_chart import draw_drift
from .step_times import draw_step_times

_FEWEST_STEPS = 3


class TrainingPictures:
    """One for each `Picture`, of the module that shows a fault or else the first. None if too little was recorded."""

    def __init__(self, run: Diagnosis) -> None:
        attempts = run.recording.attempts
        said = run.verdict.findings + run.verdict.hints
        named = [attempts[finding.attempt] for finding in said if finding.attempt < len(attempts)]
        self._evidence = Evidence(next(iter(named), run.recording.attempt))

    @cached_property
    def drift(self) -> Chart | None:
        compared = filter(None, (compare_weights(module, math.inf) for module in self._evidence.modules))
        gaps = min(compared, key=lambda gaps: gaps.onset is None, default=None)
        return draw_drift(gaps) if gaps and len(gaps.steps) >= _FEWEST_STEPS else None

    @cached_property
    def batches(self) -> Chart | None:
        enough = [steps for steps in self._evidence.sampled_steps if len(steps.reductions) >= _FEWEST_STEPS]
        sampled = min(
            enough, key=lambda steps: (not steps.same_batches()[0], not steps.module.first.passes), default=None
        )
        return draw_batches(sampled) if sampled else None

    @cached_property
    def step_times(self) -> Chart | None:
        times = max(self._evidence.step_times, key=lambda times: times.split()[:, 2].max(), default=None)
        return draw_step_times(times) if times else None

    @property
    def charts(self) -> list[Chart]:
        return list(filter(None, (getattr(self, picture) for picture in get_args(Picture))))
