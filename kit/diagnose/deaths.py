"""Finds the rank that failed first, among the peers that its failure took down."""

from __future__ import annotations

import signal
from dataclasses import dataclass

import numpy as np

from ..trace import layout
from ..trace.model import UNPAIRED, Attempt, Failure, Trace
from .pairing import requirement

KILLED_STATUSES = (-signal.SIGTERM, -signal.SIGKILL)


@dataclass(frozen=True)
class Death:
    """`time` is that of the rank's exception or, without one, of its last sign of life.

    `own` is False if a collective failed under the rank, or a launcher killed it after another had failed.
    """

    trace: Trace
    failure: Failure | None
    time: int
    own: bool

    @property
    def was_killed(self) -> bool:
        return not self.failure and self.trace.exit_status in KILLED_STATUSES


def is_exception(failure: Failure | None) -> bool:
    return failure is not None and failure.kind != "signal"


def deaths(attempt: Attempt) -> list[Death]:
    """The ranks that ended badly, the cause first."""
    found = [death for trace in attempt.traces.values() if (death := _death(attempt, trace))]
    killed = [death for death in found if death.was_killed]
    others = [death for death in found if not death.was_killed]
    first_failure = min((death.time for death in others), default=None)
    first_own = min((death.time for death in others if death.own), default=None)
    first_exit = min(filter(None, (death.trace.exit_time for death in found)), default=None)
    for death in killed:
        # A rank that was still alive when another failed is a victim of the launcher's clean-up.
        outlived = first_failure is not None and max(death.trace.pulse, death.trace.killed_at) > first_failure
        noticed_later = first_own is not None and death.trace.exit_time > first_own
        killed_later = first_exit is not None and death.trace.killed_at > first_exit
        others.append(Death(death.trace, None, death.time, not (outlived or noticed_later or killed_later)))
    return sorted(others, key=_order_of_blame)


def _order_of_blame(death: Death) -> tuple[bool, bool, int]:
    trace, failure = death.trace, death.failure
    # A rank outlives the last pulse of a probe that has stopped, by any length of time.
    undated = trace.incomplete and not is_exception(failure)
    time = max(death.time, trace.exit_time) if undated else death.time
    return not death.own, trace.exit_status == -signal.SIGTERM and not failure, time


def _death(attempt: Attempt, trace: Trace) -> Death | None:
    failure, status, is_exiting = trace.failure, trace.exit_status, trace.flags & layout.EXITING
    if failure and not failure.fatal:
        done = trace.calls["start"][trace.calls["state"] == layout.DONE]
        carried_on = np.count_nonzero(done > failure.time) > layout.CLEAN_UP_COLLECTIVES
        # Its peers may fail, and the launcher kill it, before it has finished exiting with a status of its own.
        overtaken = failure.exits and trace.killed_at > failure.time and (trace.destroyed or is_exiting)
        if carried_on or (failure.kind == "SystemExit" and status is not None and status < 0 and not overtaken):
            failure = None
    vanished = trace.exit_time and status is None and not is_exiting
    if failure and failure.kind == "SystemExit" and failure.message in ("0", "None"):
        return None  # It chose to leave. What became of it afterwards is a symptom.
    # Its status comes only once the interpreter is down, which its peers may not have to wait for.
    exiting = failure and failure.exits and is_exiting
    unwinding = status is None and (exiting or (trace.left_at and trace.left_at.handling))
    if not (status or vanished or (failure and (failure.fatal or unwinding))):
        return None
    aborted = status == -signal.SIGABRT and not is_exception(failure)
    own = not (aborted and _backend_may_have_aborted(attempt, trace)) and not (failure and failure.from_peer)
    return Death(trace, failure, failure.time if failure else trace.pulse, own)


def _backend_may_have_aborted(attempt: Attempt, trace: Trace) -> bool:
    """NCCL's watchdog aborts on a timeout. Gloo does only on a mismatch, which paired records can rule out."""
    unfinished = np.flatnonzero(np.isin(trace.calls["state"], (layout.WAITING, layout.OUTSTANDING)))
    traced = set(attempt.complete)
    for own in map(trace.collective, unfinished.tolist()):
        comparable = own.op not in (*UNPAIRED, "all_to_all", "unseen") and traced.issuperset(own.group.ranks)
        if own.signature.on_device or not comparable or trace.flags & layout.EXITING:
            return True
        if any(requirement(each) != requirement(own) for each in attempt.paired(own.group, own.position)):
            return True
    return False
