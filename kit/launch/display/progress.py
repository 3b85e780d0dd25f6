"""What the watcher tells a display while the ranks run."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum

from ...diagnose.proof.contexts import RankContexts
from ...diagnose.wording import doing
from ...format.records import RankFlag
from ...model.collective import Collective
from ...model.trace import Trace
from ...privacy.printable import printable

_MOST_QUEUED = 16  # of a device's collectives; only the oldest matter here


class Activity(str, Enum):
    RUNNING = "running"
    WAITING = "waiting"
    ENDED = "ended"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class RankProgress:
    rank: int
    epoch: int | None
    step: int | None
    hook: str
    collectives: int
    state: Activity
    waiting_in: str = ""

    @classmethod
    def of(cls, trace: Trace) -> RankProgress:
        heartbeat = trace.heartbeat
        state, waiting_in = Activity.ENDED if trace.has_ended else Activity.RUNNING, ""
        if collective := _blocked_in(trace):
            state, waiting_in = Activity.WAITING, collective.op
            if collective.purpose.kind not in ("script", "meeting"):
                waiting_in += f" ({doing(collective)})"
        return cls(
            rank=trace.rank,
            epoch=heartbeat.moment.epoch if heartbeat.moment.epoch >= 0 else None,
            step=heartbeat.moment.current_step or None,
            hook=heartbeat.whereabouts.hook,
            collectives=trace.recorded,
            state=state,
            waiting_in=waiting_in,
        )

    def __str__(self) -> str:
        parts = [
            "" if self.epoch is None else f"epoch {self.epoch}",
            "" if self.step is None else f"step {self.step}",
            f"waiting in {self.waiting_in}" if self.waiting_in else self.hook,
        ]
        what = "ended" if self.state == Activity.ENDED else " ".join(" ".join(parts).split())
        return printable(f"rank {self.rank}: {what or f'{self.collectives} collectives'}")


def _blocked_in(trace: Trace) -> Collective | None:
    """The wait graph's answer for this rank, without the other ranks' traces, which may not have been read."""
    if trace.has_ended or not trace.heartbeat.flags & RankFlag.BLOCKED:
        return None
    return next(iter(RankContexts(trace, _MOST_QUEUED).blocked_in(doomed=set(), lacking_a_peer=set())), None)


@dataclass(frozen=True)
class Progress:
    """`output` (rank 0's) and `messages` (overrides, the backend in use, stalls) are those new since the last call."""

    elapsed: float
    ranks: list[RankProgress] = field(default_factory=list)
    output: str = ""
    messages: list[str] = field(default_factory=list)
    verdict: str = ""  # once, when one is proven of a job that is left running
