"""The one layout behind the figure, the canvas and the explorer: lanes of arrays, and what to point at."""

from __future__ import annotations

import textwrap
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..format.moment import Moment
from ..format.records import State
from ..model.collective import UNPAIRED, Communicator, Signature, Site
from ..model.recording import Attempt, Recording
from ..model.trace import Trace
from ..verdict.verdict import Finding, Verdict, name_ranks
from . import folding, pairing, wording

UNFOLDED_RANKS = 4
MAX_FOLDED_LANES = 8
MAX_LANES = 64

# Rows of a lane, in pixels. The boxes take two rows: the purpose, and under it the op.
BAND_HEIGHT, BOX_HEIGHT, LANE_GAP = 17, 40, 22


class Kind(NamedTuple):
    """What the collectives of one site and one signature have in common. All of it is scrubbed."""

    op: str
    purpose: str
    name: str
    doing: str
    hook: str
    request: str
    line: str
    source: str


@dataclass(eq=False)
class Lane:
    """Ranks that behaved alike, shown by one of them. Each array has an entry for each collective."""

    ranks: list[int]
    trace: Trace
    ending: wording.Ending
    rows: np.ndarray  # of trace.calls
    kind: np.ndarray  # into Layout.kinds
    fate: np.ndarray
    pair: np.ndarray
    start: np.ndarray  # seconds from the first collective
    end: np.ndarray
    column: np.ndarray = field(init=False)
    # The counterpart in the nearest lane below that has one, or -1; and whether the two should not have met.
    partner_lane: np.ndarray = field(init=False)
    partner: np.ndarray = field(init=False)
    clash: np.ndarray = field(init=False)
    marks: dict[str, int] = field(default_factory=dict)  # by role
    absences: list[int] = field(default_factory=list)  # columns in which others wait for this lane in vain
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

    def steps(self, chosen: np.ndarray) -> tuple[np.ndarray, list[str]]:
        """For the chosen collectives, a number that rises with each new step, and each number's label."""
        calls = self.trace.calls[self.rows[chosen]]
        moments = np.stack([calls[name].astype(np.int64) for name in Moment._fields], axis=1)
        changed = np.ones(len(moments), bool)
        changed[1:] = (moments[1:] != moments[:-1]).any(axis=1)
        return np.cumsum(changed) - 1, [wording.step_label(Moment(*row)) for row in moments[changed].tolist()]


class Divergence(NamedTuple):
    """Where the ranks parted, or failing that where they are blocked."""

    column: int
    time: float
    title: str
    lines: list[str]


class Layout:
    """Lays out the attempt that the verdict is about."""

    def __init__(self, recording: Recording, verdict: Verdict, fold: bool | None = None) -> None:
        findings = [finding for finding in verdict.findings if 0 <= finding.attempt < len(recording.attempts)]
        errors = [finding for finding in findings if finding.severity == "error"]
        self.finding: Finding | None = next((each for each in errors or findings if each.marks), None) or next(
            iter(errors), None
        )
        self.attempt: Attempt = recording.attempts[self.finding.attempt] if self.finding else recording.attempt
        self.completed = verdict.outcome == "completed" and self.attempt is recording.attempt
        self.title = wording.one_line(
            self.finding.headline if self.finding else f"{verdict.outcome}: {verdict.summary}".removesuffix(": ")
        )
        self.notes: list[str] = []
        self._kinds: dict[Kind, int] = {}

        classes = self._choose_ranks(fold)
        marked = {mark.rank for mark in self.finding.marks} if self.finding else set()
        classes = [sorted(ranks, key=lambda rank: (rank not in marked, rank)) for ranks in classes]
        self.origin, last = _span([self.attempt.traces[ranks[0]] for ranks in classes])
        self.duration = max((last - self.origin) / 1e9, 1e-6)
        channels: dict[Hashable, int] = {}
        same = pairing.stand_ins(self.attempt, classes)
        self.lanes = [self._lane(ranks, channels, same) for ranks in classes]
        self.kinds = list(self._kinds)
        for lane, column in zip(self.lanes, pairing.columns(lane.pair for lane in self.lanes), strict=True):
            lane.column = column
        self._find_absences()
        self.divergence = self._divergence()
        self._link()
        self.width = max((int(lane.column[-1]) + 1 for lane in self.lanes if len(lane.column)), default=0)
        self.first_number = self._first_number()
        self.height = self._stack_lanes()
        self._note_gaps(recording)

    def _choose_ranks(self, fold: bool | None) -> list[list[int]]:
        traces = self.attempt.traces
        folded = len(traces) > UNFOLDED_RANKS if fold is None else fold
        classes = folding.alike(self.attempt, self.finding, self.completed) if folded else [[r] for r in sorted(traces)]
        shown = folding.most_telling(classes, self.finding, MAX_FOLDED_LANES if folded else MAX_LANES)
        if any(len(ranks) > 1 for ranks in shown):
            self.notes.append("Ranks that behaved alike share a lane.")
        if left_out := set(traces).difference(*shown):
            self.notes.append(f"No room for {name_ranks(left_out)}.")
        return shown

    def _note_gaps(self, recording: Recording) -> None:
        if self.attempt.missing:
            self.notes.append(f"No trace of {name_ranks(self.attempt.missing)}.")
        if dropped := max((lane.trace.dropped_calls for lane in self.lanes), default=0):
            self.notes.append(f"The trace no longer holds the first {dropped:,} collectives.")
        if len(recording.attempts) > 1:
            self.notes.append(f"Attempt {recording.attempts.index(self.attempt) + 1} of {len(recording.attempts)}.")

    def _lane(self, ranks: list[int], channels: dict[Hashable, int], same: dict[Communicator, Communicator]) -> Lane:
        trace = self.attempt.traces[ranks[0]]
        rows = np.flatnonzero(trace.calls["state"] != State.WITHDRAWN)
        calls, fates = trace.calls[rows], wording.fates(trace.calls)
        combined, kind = np.unique(calls["site"].astype(np.int64) << 32 | calls["signature"], return_inverse=True)
        kinds = [_kind(trace.sites[both >> 32], trace.signatures[both & 0xFFFFFFFF]) for both in combined.tolist()]
        numbers = np.array([self._kinds.setdefault(each, len(self._kinds)) for each in kinds], np.int64)
        start = np.maximum(calls["start"] - self.origin, 0) / 1e9
        end = np.maximum(np.maximum(calls["end"] - self.origin, 0) / 1e9, start)
        lane = Lane(
            ranks=sorted(ranks),
            trace=trace,
            ending=wording.ending(trace, fates, self.completed),
            rows=rows,
            kind=numbers[kind],
            fate=fates[rows],
            pair=pairing.pair_ids(trace, rows, channels, same),
            start=start,
            end=np.where(fates[rows] == wording.UNFINISHED, np.maximum(self.duration, start), end),
        )
        for mark in self.finding.marks if self.finding else ():
            if mark.rank == trace.rank and mark.index in rows:
                lane.marks.setdefault(mark.role, int(np.searchsorted(rows, mark.index)))
        return lane

    def _divergence(self) -> Divergence | None:
        role = "parted" if any("parted" in lane.marks for lane in self.lanes) else "blocked"
        marked = [(lane, lane.marks[role]) for lane in self.lanes if role in lane.marks]
        if not marked or not self.finding:
            return None
        column = min(int(lane.column[at]) for lane, at in marked)
        time = min(float(lane.start[at]) for lane, at in marked)
        sides: dict[str, list[int]] = {}
        doings = wording.contrast([lane.trace.collective(lane.rows[at]) for lane, at in marked])
        for (lane, _), doing in zip(marked, doings, strict=True):
            sides.setdefault(doing, []).extend(lane.ranks)
        lines = [f"{name_ranks(ranks)} {'is' if len(ranks) == 1 else 'are'} {doing}" for doing, ranks in sides.items()]
        absent = [rank for lane in self.lanes if column in lane.absences for rank in lane.ranks]
        lines = lines[:3] + [f"{name_ranks(absent)} never came"] * bool(absent)
        # The key at fault is not always the one being reduced here: it may be one that a rank left out.
        unnamed = [wording.one_line(key) for key in self.finding.keys[:1] if not any(repr(key) in s for s in lines)]
        title = "the ranks part here" if role == "parted" else "the wait begins here"
        return Divergence(column, time, title + "".join(f", over '{key}'" for key in unnamed), lines)

    def _link(self) -> None:
        # A difference of purpose that the ranks recovered from is legal: Join, or barriers in different hooks.
        meanings: dict[Hashable, int] = {}
        meaning = np.array([meanings.setdefault(_meaning(kind), len(meanings)) for kind in self.kinds], np.int64)
        for number, lane in enumerate(self.lanes):
            lane.partner_lane, lane.partner = np.full((2, len(lane.rows)), -1)
            lane.clash = np.zeros(len(lane.rows), bool)
            for below in range(number + 1, len(self.lanes)):
                other = self.lanes[below]
                alone = np.flatnonzero(lane.partner < 0)
                if not len(alone):
                    break
                found = pairing.find(lane.pair[alone], other.pair)
                mine, theirs = alone[found >= 0], found[found >= 0]
                lane.partner_lane[mine], lane.partner[mine] = below, theirs
                if self.divergence:
                    differs = meaning[lane.kind[mine]] != meaning[other.kind[theirs]]
                    agreed = lane.column[mine][~differs & (lane.column[mine] < self.divergence.column)]
                    lane.clash[mine] = differs & (lane.column[mine] > agreed.max(initial=-1))
                    lane.clash[mine] |= self._asked_differently(lane, mine, other, theirs)

    def _asked_differently(self, lane: Lane, mine: np.ndarray, other: Lane, theirs: np.ndarray) -> np.ndarray:
        """Marked pairs of one purpose that differ in what they ask for or, where the ranks part, in their line."""
        differs = np.zeros(len(mine), bool)
        for at in np.flatnonzero(np.isin(mine, list(lane.marks.values()))):
            first, second = lane.trace.collective(lane.rows[mine[at]]), other.trace.collective(other.rows[theirs[at]])
            asked = [(each.elements, each.signature.dtype, each.signature.root) for each in (first, second)]
            names = self.kinds[lane.kind[mine[at]]].name, self.kinds[other.kind[theirs[at]]].name
            unlike = asked[0] != asked[1] or (names[0] != names[1] and lane.marks.get("parted") == mine[at])
            differs[at] = unlike and first.communicator == second.communicator and first.op not in UNPAIRED
        return differs

    def _find_absences(self) -> None:
        for lane in [] if self.completed else self.lanes:
            for at in {*np.flatnonzero(lane.fate != wording.FINISHED)[:1].tolist(), *lane.marks.values()}:
                waiter, column = lane.trace.collective(lane.rows[at]), int(lane.column[at])
                if waiter.op in UNPAIRED or lane.fate[at] == wording.FINISHED:
                    continue
                members = set(waiter.communicator.ranks)
                for other in self.lanes:
                    member = next((rank for rank in other.ranks if rank in members), None)
                    if member is None or column in other.column or column in other.absences:
                        continue
                    trace = self.attempt.traces[member]
                    if (
                        not trace.incomplete
                        and self.attempt.matches.last_position(trace.rank, waiter.communicator) < waiter.position
                    ):
                        other.absences.append(column)

    def _first_number(self) -> int:
        """The number of column 0. Findings count a group's collectives from 1, after its creation, and so does this."""
        for lane in self.lanes:
            if len(lane.rows) and (first := lane.trace.collective(lane.rows[0])).op not in UNPAIRED:
                return max((first.position or int(first.op != "new_group")) - int(lane.column[0]), 0)
        return 1

    def _stack_lanes(self) -> int:
        has_hooks = any(kind.hook for kind in self.kinds)
        has_steps = any(lane.trace.calls["stage"].any() for lane in self.lanes)
        self.bands = ["step"] * has_steps + ["hook"] * has_hooks
        bands, top = BAND_HEIGHT * len(self.bands), 0
        for number, lane in enumerate(self.lanes):
            if number == 1 and len(self.lanes) == 2:
                # Two lanes face each other, so that nothing lies between the boxes of a pair.
                lane.box_y, lane.hook_y = top, top + BOX_HEIGHT + 2
                lane.step_y = lane.hook_y + BAND_HEIGHT * has_hooks
            else:
                lane.step_y, lane.hook_y, lane.box_y = top, top + BAND_HEIGHT * has_steps, top + bands
            top += bands + BOX_HEIGHT + LANE_GAP + 8 * (len(self.lanes) == 2 and number == 0)
        return max(top - LANE_GAP + 2, BOX_HEIGHT)


def _kind(site: Site, signature: Signature) -> Kind:
    line = wording.user_line(site)
    where = wording.line_label(line) if line else ""
    texts = (
        signature.op,
        site.purpose.kind,
        wording.short_name(site),
        wording.doing(site, signature.op),
        site.hook,
        wording.request(signature),
        f"logged at {where}" if site.logged_at else where,
        line.source if line else "",
    )
    return Kind(*map(wording.one_line, texts))


def _meaning(kind: Kind) -> Hashable:
    op = "message" if kind.op in UNPAIRED else kind.op
    return op, kind.purpose, "" if kind.purpose == "script" else kind.name


def _span(traces: list[Trace]) -> tuple[int, int]:
    """The first collective's start, and the last time at which any is known to have been running."""
    starts = [trace.calls["start"][trace.calls["start"] > 0] for trace in traces]
    first = min((int(start.min()) for start in starts if len(start)), default=0)
    last = first
    for trace in traces:
        last = max(last, int(trace.calls["start"].max(initial=0)), int(trace.calls["end"].max(initial=0)))
        if first and (wording.fates(trace.calls) == wording.UNFINISHED).any():
            last = max(last, trace.heartbeat.time, last + (last - first) // 200)
    return first, last
