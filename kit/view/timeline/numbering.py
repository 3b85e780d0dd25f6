"""What a collective is called by number. The views count as findings do: each process group's collectives, from 1."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ...format.records import NO_POSITION
from ...model.collective import POINT_TO_POINT, Collective, Communicator, Signature
from ...model.matches import Matches
from ...privacy.scrubber import Scrubber
from .. import phrases

if TYPE_CHECKING:
    from .lanes import Lane


def is_counted(signature: Signature) -> bool:
    """Whether it takes a number in its group. A group that was only sampled has no members, and no known order."""
    return signature.traits.is_numbered and bool(signature.communicator.ranks)


def pattern(signature: Signature) -> str:
    """Its name, with {} for its number. Empty if it has none."""
    if signature.op in POINT_TO_POINT:
        return "message {}"
    return f"collective {{}} {phrases.in_group(signature.communicator)}".strip() if is_counted(signature) else ""


def numbers(signatures: Sequence[Signature], calls: np.ndarray) -> np.ndarray:
    """Each call's number, or 0. The positions of messages count from 0, and those of collectives from 1."""
    is_message = np.array([signature.op in POINT_TO_POINT for signature in signatures], bool)[calls["signature"]]
    has_number = np.array([bool(pattern(signature)) for signature in signatures], bool)[calls["signature"]]
    return np.where(has_number & (calls["position"] != NO_POSITION), calls["position"].astype(np.int64) + is_message, 0)


def name(collective: Collective, matches: Matches | None = None) -> str:
    """ "collective 25" or, given the table of matches, "collective 25 of 26"."""
    if collective.position == NO_POSITION:
        return ""
    number = f"{collective.position + (collective.op in POINT_TO_POINT):,}"
    if matches and is_counted(collective.signature):
        group = collective.communicator
        ranks = (counterpart.rank for counterpart in matches.counterparts(collective))
        number += f" of {max(matches.last_position(rank, group) for rank in ranks):,}"
    return pattern(collective.signature).replace("{}", number, 1)


class Axis:
    """The sequence axis. It can count only one group: the one at fault, or else the busiest."""

    def __init__(self, lanes: list[Lane], scrubber: Scrubber) -> None:
        sizes: Counter[Communicator] = Counter()
        for lane in lanes:
            issued = np.bincount(lane.trace.calls["signature"][lane.rows]).tolist()
            for signature, count in zip(lane.trace.signatures, issued, strict=False):
                if count and is_counted(signature):
                    sizes[signature.communicator] += count
        marked = [
            lane.collective(lane.marks[role]) for role in ("parted", "blocked") for lane in lanes if role in lane.marks
        ]
        at_fault = (collective.communicator for collective in marked if is_counted(collective.signature))
        self._group = next(at_fault, None) or max(sizes, key=sizes.__getitem__, default=None)
        self.last = max((int(lane.number[self.counts(lane)].max(initial=0)) for lane in lanes), default=0)
        self.group = scrubber.line(phrases.in_group(self._group)) if self._group else ""
        if len(sizes) > 1:
            self.group = self.group or "in the default group"
        self.name = f"collectives {self.group}".strip() + ", in order"

    def counts(self, lane: Lane) -> np.ndarray:
        """For each of the lane's collectives, whether the axis shows its number."""
        counted = [
            is_counted(signature) and signature.communicator == self._group for signature in lane.trace.signatures
        ]
        return np.array(counted, bool)[lane.trace.calls["signature"][lane.rows]]
