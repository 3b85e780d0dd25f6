"""The wait-for graph: who is blocked, on whom, and which ranks can be proven never to move again."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from ..trace import layout
from ..trace.model import POINT_TO_POINT, Attempt, Collective, Group, Trace
from .deaths import is_exception
from .messages import complementary
from .pairing import Pairing, Slot

# A rank can finish one of these while some others have not begun it.
_ROOTED = ("broadcast", "scatter", "reduce", "gather", "unseen")


@dataclass(frozen=True)
class Wait:
    """`absent` have not reached the collective. It needs them all or, without `needs_all`, perhaps just one."""

    collective: Collective
    absent: frozenset[int]
    needs_all: bool = True
    mismatch: Slot | None = None
    doubt: str = ""  # why the wait could end even if the absent ranks never come


@dataclass
class Waits:
    blocked: dict[int, list[Wait]] = field(default_factory=dict)
    gone: set[int] = field(default_factory=set)
    stuck: set[int] = field(default_factory=set)  # proven
    stuck_but_for_doubt: set[int] = field(default_factory=set)

    def of(self, rank: int) -> Collective | None:
        return self.blocked[rank][0].collective if rank in self.blocked else None


def has_ended(trace: Trace) -> bool:
    return bool(trace.exit_time or trace.flags & layout.EXITING or (trace.failure and trace.failure.fatal))


def analyse_waits(attempt: Attempt, pairing: Pairing) -> Waits:
    """A rank whose trace is missing or incomplete is taken to be running, so nothing is proven through it."""
    waits = Waits()
    known = attempt.complete
    fronts = {rank: _blocked_in(trace) for rank, trace in known.items()}
    arrivals = _Arrivals(attempt, fronts)
    mismatches = {(slot.group, slot.position): slot for slot in pairing.mismatches if not slot.completed}
    for rank, trace in known.items():
        if fronts[rank]:
            waits.blocked[rank] = [_wait_in(each, trace, arrivals, mismatches) for each in fronts[rank]]
        elif has_ended(trace):
            waits.gone.add(rank)
    waits.stuck = _never_released(attempt, waits, heed_doubt=True)
    waits.stuck_but_for_doubt = _never_released(attempt, waits, heed_doubt=False) - waits.stuck
    return waits


def failed_for_good(trace: Trace) -> np.ndarray:
    """Marks the failed collectives that no successful one has followed."""
    calls = trace.calls
    done = np.flatnonzero(calls["state"] == layout.DONE)
    last_success = calls["start"][done[-1]] if len(done) else 0
    return (calls["state"] == layout.FAILED) & (calls["end"] >= last_success)


def _blocked_in(trace: Trace) -> list[Collective]:
    """For each blocked thread, its oldest wait. A rank that died of a failed collective was waiting in that one."""
    waiting = trace.calls["state"] == layout.WAITING
    if trace.failure and trace.failure.from_peer:
        waiting |= failed_for_good(trace)
    elif trace.flags & layout.EXITING or (trace.failure and trace.failure.fatal and is_exception(trace.failure)):
        return []
    indices = np.flatnonzero(waiting)
    _, oldest = np.unique(trace.calls["thread"][indices], return_index=True)
    return [trace.collective(index) for index in indices[oldest]]


class _Arrivals:
    """Which ranks have reached a position. On a GPU, what is queued behind a blocked collective has not begun."""

    def __init__(self, attempt: Attempt, fronts: dict[int, list[Collective]]) -> None:
        self._attempt = attempt
        self._horizon = {
            rank: front[0].index
            for rank, front in fronts.items()
            if len(front) == 1
            and front[0].signature.on_device
            and not attempt.traces[rank].process.get("several_streams")
        }
        self._absent: dict[tuple[Group, int], frozenset[int]] = {}

    def _has_begun(self, collective: Collective) -> bool:
        queued = collective.signature.on_device and collective.state != layout.DONE
        return not queued or collective.index <= self._horizon.get(collective.rank, collective.index)

    def _has_reached(self, rank: int, group: Group, position: int) -> bool:
        trace = self._attempt.traces.get(rank)
        if trace is None or trace.last_position(group) < position:
            return False
        collective = trace.at(group, position) if rank in self._horizon else None
        return collective is None or self._has_begun(collective)

    def absent_from(self, group: Group, position: int) -> frozenset[int]:
        if (group, position) not in self._absent:
            absent = frozenset(rank for rank in group.ranks if not self._has_reached(rank, group, position))
            self._absent[group, position] = absent
        return self._absent[group, position]

    def is_answered(self, own: Collective, peer: int) -> bool:
        """Whether `peer` has posted the receive for this send, or the send for this receive."""
        trace = self._attempt.traces.get(peer)
        if trace is None:
            return False
        indices = complementary(trace, own)
        calls = trace.calls[indices]
        # Once receives from any source are in play the two ends count differently, and only an open op tells.
        sources = [own.signature.peer, *(trace.signatures[each].peer for each in np.unique(calls["signature"]))]
        counted = None not in sources
        answers = np.isin(calls["state"], (layout.OUTSTANDING, layout.WAITING, layout.FAILED))
        if counted:
            answers = calls["position"] >= own.position
        return any(self._has_begun(trace.collective(index)) for index in indices[answers][:1])


def _wait_in(
    collective: Collective, trace: Trace, arrivals: _Arrivals, mismatches: dict[tuple[Group, int], Slot]
) -> Wait:
    signature, group = collective.signature, collective.group
    over = collective.state == layout.FAILED or has_ended(trace)
    doubt = "its wait has a timeout of its own" if collective.timed and not over else ""
    if collective.op in POINT_TO_POINT:
        peers = {signature.peer} if signature.peer is not None else set(group.ranks) - {collective.rank}
        answered = any(arrivals.is_answered(collective, peer) for peer in peers)
        absent, needs_all = frozenset(() if answered else peers), False
    elif collective.op == "read":
        absent, needs_all = frozenset(group.ranks) - {collective.rank}, False
    else:
        absent, needs_all = arrivals.absent_from(group, collective.position), collective.op not in _ROOTED
        if slot := mismatches.get((group, collective.position)):
            timed = any(each.timed and each.state != layout.FAILED for each in slot.collectives)
            return Wait(collective, absent, needs_all, slot, doubt or "one of the waits has a timeout" * timed)
        if collective.op in ("broadcast", "scatter") and signature.root in absent:
            absent, needs_all = frozenset({signature.root}), True
        elif collective.op in ("reduce", "gather") and signature.root == collective.rank:
            needs_all = True
    if not over and not doubt:
        if group.timeout:
            doubt = f"its group has a timeout of {group.timeout:g} s, which the script may catch"
        elif trace.flags & layout.OTHER_THREADS:
            doubt = "another of its threads is running the script's code"
        elif signature.on_device and trace.process.get("several_streams"):
            doubt = "it issues collectives on several CUDA streams"
    return Wait(collective, absent, needs_all, None, doubt)


def _never_released(attempt: Attempt, waits: Waits, heed_doubt: bool) -> set[int]:
    """Start from all blocked ranks, and release each whose wait could end, until none can be."""
    stuck = set(waits.blocked)
    departed: dict[Group, set[int]] = defaultdict(set)
    for rank, trace in attempt.traces.items():
        for group in trace.destroyed:
            departed[group].add(rank)

    def is_hopeless(wait: Wait, answers: dict[tuple, bool]) -> bool:
        if heed_doubt and wait.doubt:
            return False
        if wait.mismatch:
            return True
        identity = (id(wait.absent), wait.needs_all, wait.collective.group)
        if identity not in answers:
            left = departed[wait.collective.group]
            never = [rank in stuck or rank in waits.gone or rank in left for rank in wait.absent]
            answers[identity] = any(never) if wait.needs_all else bool(never) and all(never)
        return answers[identity]

    while True:
        answers: dict[tuple, bool] = {}
        released = {rank for rank in stuck if not all(is_hopeless(wait, answers) for wait in waits.blocked[rank])}
        if not released:
            return stuck
        stuck -= released
