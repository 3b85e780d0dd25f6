"""Every rank's stack and source at one collective, side by side, with library frames folded."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
from markupsafe import Markup

from ..format.entries import Frame, Stack
from ..model.collective import POINT_TO_POINT, UNPAIRED, Collective
from ..model.recording import Attempt
from ..model.trace import Trace
from . import pairing, wording
from .lanes import Lane, Layout
from .palette import PURPOSES
from .templates import render

MOST_CARDS = 8
_LIBRARY_ROOT = re.compile(r".*/(?:site-packages|dist-packages|lib/python[\d.]+)/")


@dataclass
class Card:
    """What some ranks were doing."""

    ranks: list[int]
    title: str
    facts: list[str] = field(default_factory=list)
    alarm: str = ""
    stack: Stack = ()
    logged_at: Frame | None = None
    colour: str = "#888888"

    def stretches(self) -> list[tuple[bool, str, list[tuple[str, Frame]]]]:
        """The stack cut where it passes between the user's code and libraries, with the names of those libraries."""
        found = []
        for user, frames in groupby(self.stack, key=lambda frame: frame.user):
            named = [(_short_path(frame), frame) for frame in frames]
            found.append((user, ", ".join(dict.fromkeys(path.split("/")[0] for path, _ in named)), named))
        return found


def _short_path(frame: Frame) -> str:
    path = frame.file.replace("\\", "/")
    return "/".join(path.split("/")[-1:]) if frame.user else _LIBRARY_ROOT.sub("", path).lstrip("/")


def at_collective(attempt: Attempt, chosen: Collective) -> Markup:
    """The chosen collective beside its counterparts, and beside the ranks that never issued one."""
    if chosen.op in UNPAIRED:
        peer = chosen.signature.peer if chosen.op in POINT_TO_POINT else None
        members, found = [] if peer is None else [peer], [chosen, *_other_end(attempt, chosen)]
    else:
        members, found = (
            list(chosen.communicator.ranks),
            attempt.matches.paired(chosen.communicator, chosen.position) or [chosen],
        )
    cards = [_collective_card(attempt.traces[each.rank], each) for each in found]
    for rank in sorted(set(members) - {each.rank for each in found}):
        trace = attempt.traces.get(rank)
        if trace is None:
            cards.append(Card([rank], "left no trace"))
        elif trace.incomplete or (
            attempt.matches.last_position(trace.rank, chosen.communicator) > chosen.position
            and chosen.op not in UNPAIRED
        ):
            cards.append(Card([rank], "its trace does not hold this collective"))
        else:
            card = _ending_card(trace)
            card.title, card.facts = "never issued this collective", [f"In the end: {card.title}", *card.facts]
            cards.append(card)
    return _side_by_side(cards)


def at_divergence(layout: Layout) -> Markup:
    """Each lane where the ranks parted. A lane with no such mark is shown as it ended."""
    if not any("parted" in lane.marks for lane in layout.lanes):
        return Markup()
    cards = []
    for lane in layout.lanes:
        at = lane.marks.get("parted")
        card = (
            _ending_card(lane.trace)
            if at is None
            else _collective_card(lane.trace, lane.trace.collective(lane.rows[at]))
        )
        cards.append(card)
        card.ranks = list(lane.ranks)
    return _side_by_side(cards)


def at_end(layout: Layout) -> Markup:
    """Where each lane was when the run ended. Empty if it completed, or if that is where the ranks parted."""
    if layout.completed or all(_ended_where_it_parted(lane) for lane in layout.lanes):
        return Markup()
    cards = [_ending_card(lane.trace) for lane in layout.lanes]
    for card, lane in zip(cards, layout.lanes, strict=True):
        card.ranks = list(lane.ranks)
    for lane in layout.lanes:
        cards += [
            Card(list(lane.ranks), "a data loader worker", stack=each) for each in lane.trace.heartbeat.worker_stacks
        ]
    return _side_by_side(cards)


def _ended_where_it_parted(lane: Lane) -> bool:
    return "parted" in lane.marks and lane.rows[lane.marks["parted"]] == lane.ending.row


def _other_end(attempt: Attempt, message: Collective) -> list[Collective]:
    peer = None if message.signature.peer is None else attempt.traces.get(message.signature.peer)
    if peer is None or message.op not in POINT_TO_POINT:
        return []
    channels: dict[Hashable, int] = {}
    mine, theirs = (
        pairing.pair_ids(t, np.arange(len(t.calls)), channels, {}) for t in (attempt.traces[message.rank], peer)
    )
    return [peer.collective(int(index)) for index in np.flatnonzero(theirs == mine[message.index])]


def _collective_card(trace: Trace, collective: Collective) -> Card:
    site, fate = collective.site, int(wording.fates(trace.calls[collective.index : collective.index + 1])[0])
    where = ", ".join(filter(None, [site.hook, wording.step_label(collective.moment)]))
    return Card(
        ranks=[collective.rank],
        title=f"{collective.op}, {site.purpose.doing}",
        facts=[where, f"from {site.callback}" if site.callback else "", wording.request(collective.signature)],
        alarm="" if fate == wording.FINISHED else wording.FATES[fate],
        stack=site.stack,
        logged_at=site.logged_at if site.logged_at not in site.stack else None,
        colour=PURPOSES[site.purpose.kind][0],
    )


def _ending_card(trace: Trace) -> Card:
    ending = wording.ending(trace, wording.fates(trace.calls), completed=False)
    if ending.row is not None:
        card = _collective_card(trace, trace.collective(ending.row))
        card.title = ending.title + card.title[card.title.index(",") :]
        return card
    if trace.exit.failure and trace.exit.failure.fatal:
        return Card(
            [trace.rank],
            ending.title,
            [wording.one_line(trace.exit.failure.message, 600)],
            "",
            trace.exit.failure.stack,
        )
    site = trace.heartbeat.whereabouts if trace.exit.status != 0 and not trace.is_exiting else None
    where = ", ".join(filter(None, [site.hook, wording.step_label(trace.heartbeat.moment)])) if site else ""
    return Card([trace.rank], ending.title, [where], stack=site.stack if site else ())


def _side_by_side(cards: Iterable[Card]) -> Markup:
    alike: dict[Hashable, Card] = {}
    for card in cards:
        kept = alike.setdefault((card.title, *card.facts, card.alarm, card.stack), card)
        if kept is not card:
            kept.ranks += card.ranks
    # The rarest are the likeliest to be at fault, so they are the last to be left out.
    by_rarity = sorted(alike.values(), key=lambda card: len(card.ranks))
    shown = by_rarity if len(by_rarity) <= MOST_CARDS else [*by_rarity[: MOST_CARDS - 1], by_rarity[-1]]
    left_out = (
        [rank for card in by_rarity[MOST_CARDS - 1 : -1] for rank in card.ranks] if shown is not by_rarity else []
    )
    return render("stacks.html", "cards", sorted(shown, key=lambda card: min(card.ranks)), left_out)
