"""The lines between lanes: each collective's counterpart below, and whether the two should not have met."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from ...diagnose.proof.disagreements import requirement
from ...model.collective import UNPAIRED
from .columns import find
from .lanes import CollectiveKind, Lane


def link(lanes: list[Lane], kinds: list[CollectiveKind], fault_column: int | None) -> None:
    """Set each lane's `partner_lane`, `partner` and `clash`. In a run with no fault to point at, nothing clashes."""
    meanings: dict[Hashable, int] = {}
    meaning = np.array([meanings.setdefault(_meaning(kind), len(meanings)) for kind in kinds], np.int64)
    for number, lane in enumerate(lanes):
        lane.partner_lane, lane.partner = np.full((2, len(lane.rows)), -1)
        lane.clash = np.zeros(len(lane.rows), bool)
        for below, other in enumerate(lanes[number + 1 :], number + 1):
            alone = np.flatnonzero(lane.partner < 0)
            if not len(alone):
                break
            found = find(lane.match[alone], other.match)
            mine, theirs = alone[found >= 0], found[found >= 0]
            lane.partner_lane[mine], lane.partner[mine] = below, theirs
            if fault_column is None:
                continue
            # A difference of purpose that the ranks recovered from is legal: Join, or barriers in different hooks.
            differs = meaning[lane.kind[mine]] != meaning[other.kind[theirs]]
            agreed = lane.column[mine][~differs & (lane.column[mine] < fault_column)]
            lane.clash[mine] = differs & (lane.column[mine] > agreed.max(initial=-1))
            for at in np.intersect1d(mine, list(lane.marks.values())).astype(int).tolist():
                lane.clash[at] |= _asked_differently(lane, at, other, kinds)


def _meaning(kind: CollectiveKind) -> Hashable:
    # The two ends of a message are meant to be in different code.
    if kind.op in UNPAIRED:
        return "message"
    return kind.op, kind.purpose, "" if kind.purpose == "script" else kind.name


def _asked_differently(lane: Lane, at: int, other: Lane, kinds: list[CollectiveKind]) -> bool:
    """Whether a marked pair differs in what it asks for or, where the ranks part, in its line."""
    own, theirs = lane.collective(at), other.collective(lane.partner[at])
    if own.op in UNPAIRED:
        return False
    named_differently = kinds[lane.kind[at]].name != kinds[other.kind[lane.partner[at]]].name
    part_here = lane.marks.get("parted") == at and other.marks.get("parted") == lane.partner[at]
    return requirement(own) != requirement(theirs) or (named_differently and part_here)
