"""Tells a rank that had done its part from one that ended in mid-work."""

from __future__ import annotations

import numpy as np

from ..format.records import State
from ..model.collective import POINT_TO_POINT, Collective
from ..model.recording import Attempt
from .contexts import failed_for_good


def ranks_with_work_left(attempt: Attempt) -> set[int]:
    """The ranks that had not destroyed their groups, and that some collective still needed."""
    # A launcher that restarts its ranks goes on to succeed whatever became of these.
    needed = {rank for rank, trace in attempt.traces.items() if trace.process.may_restart}
    for trace in attempt.traces.values():
        for index in (*trace.unfinished(), *np.flatnonzero(failed_for_good(trace))):
            collective = trace.collective(index)
            ranks = _ranks_in(collective)
            if not needed.issuperset(ranks) and _was_cut_short(attempt, collective):
                needed.update(ranks)
    return {rank for rank, trace in attempt.traces.items() if rank in needed and not trace.exit.left_at}


def _ranks_in(collective: Collective) -> tuple[int, ...]:
    peer = collective.signature.peer
    return collective.communicator.ranks if peer is None else (collective.rank, peer)


def _was_cut_short(attempt: Attempt, collective: Collective) -> bool:
    if collective.state == State.FAILED:
        return True
    if collective.state == State.OUTSTANDING and collective.op in POINT_TO_POINT:
        return False  # A rank may keep a receive posted to its end.
    counterparts = attempt.matches.counterparts(collective)
    if any(counterpart.state == State.DONE for counterpart in counterparts):
        return False
    # Unless a thread waits for it, its end is noticed only a moment later.
    holds_a_thread = collective.state == State.WAITING and collective.waiter == collective.thread
    return holds_a_thread or len(counterparts) < len(_ranks_in(collective))
