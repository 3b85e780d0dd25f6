"""Reopens the collectives that NCCL gave up on. It frees their streams first, so the probe may see them finish."""

from __future__ import annotations

from ..format.records import State
from ..model.recording import Attempt


def reopen_cancelled(attempt: Attempt) -> None:
    """On a rank that was aborted, a collective that a peer never issued cannot have finished."""
    aborted = [trace for trace in attempt.traces.values() if trace.exit.was_aborted]
    if not aborted:
        return
    matches, complete = attempt.matches, attempt.complete
    for communicator in matches.communicators:
        reached = [matches.last_position(rank, communicator) for rank in communicator.ranks if rank in complete]
        frontier = min((position for position in reached if position >= 0), default=None)
        if frontier is None:
            continue
        for trace in aborted:
            sequence = matches.sequence(trace.rank, communicator)
            for own in map(trace.collective, sequence[trace.calls["position"][sequence] > frontier]):
                if own.state == State.DONE and own.signature.on_device and own.traits.needs_every_rank:
                    trace.calls["state"][own.index], trace.calls["end"][own.index] = State.WAITING, 0
