"""One lane of a timeline: a rank's collectives as arrays."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ...format.moment import Moment
from ...model.collective import Collective, Signature, Site
from ...model.trace import Trace
from ...privacy.scrubber import Scrubber
from ...verdict.verdict import Role, name_ranks
from .. import phrases
from . import numbering
from .final_states import FinalState

# Rows of a lane, in pixels. The boxes take two rows: the purpose, and under it the op.
BAND_HEIGHT, BOX_HEIGHT, LANE_GAP = 17, 40, 22


class CollectiveKind(NamedTuple):
    """What the collectives of one site and one signature have in common. All of it is scrubbed."""

    op: str
    purpose: str
    name: str
    call: str
    hook: str
    request: str
    line: str
    source: str
    numbered: str  # "collective {}"

    @classmethod
    def of(cls, site: Site, signature: Signature, scrubber: Scrubber) -> CollectiveKind:
        line = phrases.user_line(site)
        where = phrases.line_label(line) if line else ""
        texts = (
            signature.op,
            site.purpose.kind,
            phrases.short_name(site),
            phrases.call(site, signature),
            site.hook,
            phrases.request(signature),
            f"logged at {where}" if site.logged_at else where,
            line.source if line else "",
            numbering.pattern(signature),
        )
        return cls(*map(scrubber.line, texts))


@dataclass(eq=False)
class Lane:
    """Ranks that behaved alike, shown by the trace of one. Each array has an entry for each collective."""

    ranks: list[int]
    trace: Trace
    final: FinalState
    rows: np.ndarray  # of trace.calls
    kind: np.ndarray  # into Layout.kinds
    number: np.ndarray  # as findings count, or 0
    completion: np.ndarray
    match: np.ndarray  # its id in the table of matches, or a negative number of its own
    start: np.ndarray  # seconds from the first collective
    end: np.ndarray
    column: np.ndarray = field(init=False)
    # The counterpart in the nearest lane below that has one, or -1; and whether the two should not have met.
    partner_lane: np.ndarray = field(init=False)
    partner: np.ndarray = field(init=False)
    clash: np.ndarray = field(init=False)
    marks: dict[Role, int] = field(default_factory=dict)
    absences: list[int] = field(default_factory=list)  # columns of awaited collectives that this lane never issued
    step_y: int = 0
    hook_y: int = 0
    box_y: int = 0

    @property
    def label(self) -> str:
        return name_ranks(self.ranks)

    @property
    def label_lines(self) -> list[str]:
        """The label, for a narrow margin."""
        lines = textwrap.wrap(self.label, 9, break_on_hyphens=False)
        return lines if len(lines) <= 3 else [f"{len(self.ranks):,}", "ranks", f"from {self.ranks[0]}"]

    @property
    def ending(self) -> str:
        """How its ranks ended, as one line."""
        return f"{self.label}: " + ", ".join([self.final.title, *self.final.details])

    def collective(self, at: int) -> Collective:
        return self.trace.collective(self.rows[at])

    def place_of(self, index: int) -> int | None:
        """Where in the lane's arrays a record of its trace is."""
        at = int(np.searchsorted(self.rows, index))
        return at if at < len(self.rows) and self.rows[at] == index else None

    def steps(self, chosen: np.ndarray) -> tuple[np.ndarray, list[str]]:
        """For the chosen collectives, a number that rises with each new step, and each number's label."""
        calls = self.trace.calls[self.rows[chosen]]
        moments = np.stack([calls[name].astype(np.int64) for name in Moment._fields], axis=1)
        changed = np.ones(len(moments), bool)
        changed[1:] = (moments[1:] != moments[:-1]).any(axis=1)
        return np.cumsum(changed) - 1, [phrases.step_label(Moment(*row)) for row in moments[changed].tolist()]
