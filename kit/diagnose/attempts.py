"""Runs the rules on one attempt."""

from __future__ import annotations

import math
from collections.abc import Callable

from ..verdict.verdict import Finding
from .evidence import Conclusion, Evidence
from .rules import (
    crash,
    crossed,
    deadlock,
    latent_hang,
    messages,
    metric_reset,
    padded_evaluation,
    replica_drift,
    same_batches,
    same_order,
    same_seed,
    split_differs,
    stall,
    straggler,
    uneven_monitor,
    unsynced_value,
    wrong_value,
)

# The first that concludes anything names the root cause.
ENDING_RULES: tuple[Callable[[Evidence], Conclusion | None], ...] = (
    crash.failed_before_meeting,
    deadlock.mismatch,
    crash.failed_by_itself,
    messages.oversized_message,
    deadlock.cycle,
    crash.collective_failed,
    stall.unproven,
)
# For what is wrong although every collective completed. Each gets the time at which a louder fault began, and
# the findings so far, whose keys it leaves to them.
SILENT_RULES: tuple[Callable[[Evidence, float, list[Finding]], list[Finding]], ...] = (
    crossed.crossed_values,
    crossed.different_reductions,
    metric_reset.discarded_updates,
    wrong_value.wrong_values,
    uneven_monitor.uneven_monitors,
    replica_drift.replica_drifts,
    same_batches.same_batches,
    split_differs.split_differs,
    same_order.same_order,
)
# For what may be meant, or only costs time. Each gets the findings.
HINT_RULES: tuple[Callable[[Evidence, list[Finding]], list[Finding]], ...] = (
    straggler.stragglers,
    latent_hang.latent_hangs,
    unsynced_value.unsynced_values,
    padded_evaluation.padded_evaluations,
    same_seed.same_seeds,
)


def conclude(evidence: Evidence) -> Conclusion:
    return next(filter(None, (rule(evidence) for rule in ENDING_RULES)), Conclusion(None, None, math.inf))


def silent_findings(evidence: Evidence, before: float) -> list[Finding]:
    findings: list[Finding] = []
    for rule in SILENT_RULES:
        findings += rule(evidence, before, findings)
    return findings


def hints_for(evidence: Evidence, findings: list[Finding]) -> list[Finding]:
    return [hint for rule in HINT_RULES for hint in rule(evidence, findings)]
