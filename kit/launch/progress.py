"""What the watcher tells a display while the ranks run."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum

import numpy as np

from ..diagnose.wording import doing
from ..format.records import RankFlag, State
from ..model.trace import Trace
from ..verdict.privacy import printable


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
        waiting = np.flatnonzero(trace.calls["state"] == State.WAITING)
        state, waiting_in = Activity.ENDED if trace.has_ended else Activity.RUNNING, ""
        if len(waiting) and not trace.has_ended and heartbeat.flags & RankFlag.BLOCKED:
            collective = trace.collective(waiting[0])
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


@dataclass(frozen=True)
class Progress:
    """`output` (rank 0's) and `messages` (overrides, the backend in use, stalls) are those new since the last call."""

    elapsed: float
    ranks: list[RankProgress] = field(default_factory=list)
    output: str = ""
    messages: list[str] = field(default_factory=list)
    verdict: str = ""  # once, when one is proven of a job that is left running
