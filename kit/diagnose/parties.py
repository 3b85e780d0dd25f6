"""The two sides of a parting, and what is said about it."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..trace.model import Collective, Moment, Trace
from .wording import doing, verb


@dataclass(frozen=True)
class Party:
    """Ranks that behaved alike, shown by one of them. Without a collective, they have left."""

    trace: Trace
    ranks: list[int]
    collective: Collective | None

    @property
    def moment(self) -> Moment:
        return self.collective.moment if self.collective else self.trace.moment

    @property
    def kind(self) -> str:
        return self.collective.purpose.kind if self.collective else ""

    @property
    def is_doing(self) -> str:
        if self.collective:
            return f"{verb(self.ranks, 'is', 'are')} {doing(self.collective)}"
        return f"{verb(self.ranks, 'has', 'have')} left"


@dataclass(frozen=True)
class Cause:
    headline: str
    help: str
    culprit: Party | None = None  # the party whose collective the other lacks
    fixed_by_backend: bool = False
    notes: list[str] = field(default_factory=list)
    sized: bool = False
    also: Collective | None = None  # an earlier one of the kind that was skipped, whose line is worth citing
    blames_other: bool = False  # the fault is in lacking the collective, not in issuing it
