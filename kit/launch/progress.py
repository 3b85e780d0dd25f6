"""What the watcher tells a display while the ranks run."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class RankProgress:
    rank: int
    epoch: int | None
    step: int | None
    hook: str
    collectives: int
    state: str  # running, waiting or ended
    waiting_in: str = ""

    def __str__(self) -> str:
        parts = [
            "" if self.epoch is None else f"epoch {self.epoch}",
            "" if self.step is None else f"step {self.step}",
            f"waiting in {self.waiting_in}" if self.waiting_in else self.hook,
        ]
        doing = "ended" if self.state == "ended" else " ".join(part for part in parts if part)
        return f"rank {self.rank}: {doing or f'{self.collectives} collectives'}"


@dataclass(frozen=True)
class Progress:
    """`output` (rank 0's) and `messages` (overrides, the backend in use, stalls) are those new since the last call."""

    elapsed: float
    ranks: list[RankProgress] = field(default_factory=list)
    output: str = ""
    messages: list[str] = field(default_factory=list)
