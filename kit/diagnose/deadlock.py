"""The finding for ranks that are out of step: in a deadlock, or in collectives that cannot work together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace

from ..trace import layout
from ..trace.model import UNPAIRED, Attempt, Collective, Trace
from .causes import name_cause
from .messages import add_message_count
from .pairing import Slot, requirement
from .parties import Cause, Party
from .parting import Parting, find_parting, fork_of, reason_for
from .verdict import Finding, Mark, Place, Side, name_ranks
from .waits import Waits
from .wording import distinct, doing, most_telling, ordinal, place, places_of, plural, side_of, stack_places

_MOST_SIDES = 4


def explain(attempt: Attempt, waits: Waits, mismatch: Slot | None, kind: str) -> tuple[Finding, int]:
    """The finding, and the time at which the ranks parted. Without a `mismatch`, some ranks must be stuck."""
    first, second = _two_that_differ(mismatch) if mismatch else _two_on_a_cycle(attempt, waits)
    traces = attempt.traces[first], attempt.traces[second]
    now = {each.rank: each for each in mismatch.collectives} if mismatch else {}

    def blocked_in(rank: int) -> Collective | None:
        return now.get(rank) or waits.of(rank)

    parting = _earliest_parting(*traces, mismatch, [blocked_in(first), blocked_in(second)])

    def at_parting(rank: int) -> Collective | None:
        return (parting and attempt.traces[rank].at(parting.group, parting.position)) or blocked_in(rank)

    parties = _parties(attempt, waits, at_parting)
    chosen = [_represented_by(parties, trace, at_parting(trace.rank)) for trace in traces]
    if chosen[0].ranks == chosen[1].ranks:
        chosen = [replace(party, ranks=[party.trace.rank]) for party in chosen]
    chosen.sort(key=lambda party: party.ranks)
    cause = name_cause(chosen[0], chosen[1], parting.extra if parting else None)
    rest = [party for party in parties if not {first, second} & set(party.ranks)]
    finding = _finding(kind, cause, chosen, rest)
    if creation := _groups_out_of_step(chosen, mismatch):
        finding = replace(finding, **creation)
    elif parting:
        _add_history(finding, parting, chosen, blocked_in)
    _add_context(finding, chosen)
    for party in chosen:
        if party.collective:
            add_message_count(finding, attempt, party.collective)
    for rank in attempt.traces:
        parted, blocked = at_parting(rank), waits.of(rank)
        finding.marks += [Mark(rank, parted.index, "parted")] if parted else []
        finding.marks += [Mark(rank, blocked.index, "blocked")] if blocked else []
    times = [party.collective.start for party in chosen if party.collective]
    return finding, min(times, default=0)


def _two_that_differ(slot: Slot) -> tuple[int, int]:
    """The odd one out, and one of the majority."""
    classes: dict[Hashable, list[int]] = defaultdict(list)
    for each in slot.collectives:
        classes[requirement(each)].append(each.rank)
    if len(classes) == 1:  # An all-to-all: find a sender and a receiver that disagree.
        at = {rank: number for number, rank in enumerate(slot.group.ranks)}
        sized = [
            each for each in slot.collectives if len(each.signature.sends) == len(each.signature.receives) == len(at)
        ]
        for sender in sized:
            for receiver in sized:
                sent, expected = sender.signature.sends[at[receiver.rank]], receiver.signature.receives[at[sender.rank]]
                if sender is not receiver and sent != expected:
                    return sender.rank, receiver.rank
        return slot.collectives[0].rank, slot.collectives[1].rank
    ordered = sorted(classes.values(), key=len)
    return ordered[0][0], ordered[-1][0]


def _two_on_a_cycle(attempt: Attempt, waits: Waits) -> tuple[int, int]:
    """Follow the waits until they come round, or end at a rank that has left. Ranks on the way are only bystanders."""
    path = {min(waits.stuck): 0}
    rank = min(waits.stuck)
    while True:
        wait = waits.blocked[rank][0]
        group = wait.collective.group
        absent = [each for each in wait.absent if each in attempt.traces]
        if left := [each for each in absent if each in waits.gone or group in attempt.traces[each].destroyed]:
            return rank, min(left)
        following = min((each for each in absent if each in waits.stuck), default=rank)
        if following in path:
            cycle = list(path)[path[following] :]
            edges = list(zip(cycle, cycle[1:] + cycle[:1], strict=True))
            return min(edges, key=lambda edge: waits.blocked[edge[0]][0].collective.purpose.kind == "meeting")
        path[following], rank = len(path), following


def _earliest_parting(
    first: Trace, second: Trace, mismatch: Slot | None, blocked: list[Collective | None]
) -> Parting | None:
    if any(each and each.op in ("send", "recv") for each in blocked):
        return None
    groups = {each.group for each in blocked if each and each.op not in UNPAIRED and each.purpose.kind != "meeting"}
    partings = [
        find_parting(first, second, group, mismatch.position if mismatch and group == mismatch.group else None)
        for group in groups
        if first.rank in group.ranks and second.rank in group.ranks
    ]
    return min(filter(None, partings), key=lambda parting: parting.time, default=None)


def _parties(attempt: Attempt, waits: Waits, collective_of: Callable[[int], Collective | None]) -> list[Party]:
    """The ranks that are blocked or have left, grouped by what they did."""
    alike: dict[Hashable, Party] = {}
    for rank, trace in attempt.traces.items():
        each = collective_of(rank)
        if each or rank in waits.gone or trace.destroyed:
            deed = each and (each.group, requirement(each), reason_for(each.site), each.moment, each.signature.sends)
            alike.setdefault(deed, Party(trace, [], each)).ranks.append(rank)
    return list(alike.values())


def _represented_by(parties: list[Party], trace: Trace, collective: Collective | None) -> Party:
    ranks = next((party.ranks for party in parties if trace.rank in party.ranks), [trace.rank])
    return Party(trace, ranks, collective)


def _side(party: Party, sized: bool) -> Side:
    if party.collective:
        return side_of(party.collective, party.ranks, sized)
    return Side(party.ranks, "left", detail="without issuing it", places=_places(party)[:1])


def _without_common_callers(sides: list[Side]) -> list[Side]:
    common = set.intersection(*({each.label for each in side.places[1:]} for side in sides))
    return [
        replace(side, places=side.places[:1] + [each for each in side.places[1:] if each.label not in common])
        for side in sides
    ]


def _places(party: Party) -> list[Place]:
    if party.collective:
        return places_of(party.collective, party.ranks)
    last = party.trace.failure or party.trace.left_at
    return stack_places(last.stack, party.ranks, "left here") if last else []


def _finding(kind: str, cause: Cause, chosen: list[Party], rest: list[Party]) -> Finding:
    ordered = sorted(chosen, key=lambda party: party is not cause.culprit)
    places = [_places(party) for party in ordered]
    if cause.also:
        places.append(places_of(cause.also, ordered[1].ranks)[:1])
    if ordered[0].collective and ordered[1].collective:
        fork = fork_of(ordered[0].collective.site, ordered[1].collective.site) or ()
        for frame, party, own in zip(fork, ordered, places, strict=False):
            if frame.user:
                own.insert(min(1, len(own)), place(frame, party.ranks, "the ranks' paths part here"))
    keys = [party.collective.site.key for party in ordered if party.collective and party.collective.site.key]
    if cause.culprit and (
        cause.culprit.kind != "log" or cause.blames_other
    ):  # The other rank's key is only what it happened to reach next.
        keys = []
    shown = sorted(chosen + rest[: _MOST_SIDES - 2], key=lambda party: party.ranks)
    smaller = min(ordered[:: -1 if cause.blames_other else 1], key=lambda party: len(party.ranks))
    notes = list(cause.notes)
    if len(smaller.ranks) < max(len(party.ranks) for party in chosen):
        notes.insert(0, f"the odd {'ones out are' if smaller.ranks[1:] else 'one out is'} {name_ranks(smaller.ranks)}")
    return Finding(
        severity="error",
        kind=kind,
        headline=f"{kind}: {cause.headline}",
        keys=list(dict.fromkeys(keys)),
        places=most_telling(*map(distinct, places), *(_places(party)[:1] for party in rest[:2])),
        help=cause.help,
        fixed_by_backend=cause.fixed_by_backend,
        ranks=smaller.ranks,
        sides=_without_common_callers([_side(party, cause.sized) for party in shown]),
        notes=notes,
    )


def _add_history(
    finding: Finding, parting: Parting, chosen: list[Party], blocked_in: Callable[[int], Collective | None]
) -> None:
    """Say how long the ranks agreed, and where they ended up if that is somewhere else."""
    paired = bool(parting.first and parting.second) and all(
        each and each.state == layout.DONE for each in (parting.first, parting.second)
    )
    # Position 0 is the group's creation.
    agreed = f"the ranks agree for {plural(max(parting.position - 1, 0), 'collective')}"
    if paired and parting.first:
        what = "barriers" if parting.first.op == "barrier" else "collectives"
        agreed += f"; at the {ordinal(parting.position)}, two unrelated {what} paired up"
    finding.notes.append(agreed)
    later = []
    for party in chosen:
        parted, blocked = party.collective, blocked_in(party.trace.rank)
        if not parted or not blocked or parted.index == blocked.index:
            continue
        if (reason_for(parted.site), parted.moment) == (reason_for(blocked.site), blocked.moment):
            # Logging and metrics open with a barrier. The op after it says more.
            for side in finding.sides:
                side.op = blocked.op if side.ranks == party.ranks else side.op
        else:
            later.append(f"{name_ranks(party.ranks)} {doing(blocked)}" + f" ({blocked.where})" * bool(blocked.where))
            finding.places = distinct(finding.places[:4] + places_of(blocked, party.ranks)[:1] + finding.places[4:])
    if later:
        finding.notes.append(f"they drifted on, and ended with {' and '.join(later)}")


def _add_context(finding: Finding, chosen: list[Party]) -> None:
    for party in chosen:
        collective, trace = party.collective, party.trace
        if not collective:
            continue
        if error := collective.site.handling:
            finding.notes.append(
                f"{name_ranks(party.ranks)} issued it while handling {error.kind}: {error.message:.200}"
            )
            finding.places = distinct(stack_places(error.stack, party.ranks, "raised here")[:1] + finding.places)
        host = stack_places(trace.whereabouts.stack, party.ranks, "") if trace.whereabouts else []
        if collective.signature.on_device and host and host[0].line not in [each.line for each in finding.places]:
            finding.notes.append(
                f"the host of {name_ranks(party.ranks)} ran ahead of its GPU, as far as {host[0].label}"
            )
    for party in chosen:  # Lightning's own collectives have only the line that started the Trainer.
        if party.collective and not any(party.trace.rank in each.ranks for each in finding.places):
            started = stack_places(party.collective.site.stack, party.ranks, "running here")
            finding.places = distinct(finding.places + started[:1])
            for side in finding.sides:
                if side.ranks == party.ranks and party.moment.run > min(each.moment.run for each in chosen):
                    side.places = started[:1]


def _groups_out_of_step(chosen: list[Party], mismatch: Slot | None) -> dict | None:
    """Groups are matched by the order of their creation, so every rank must make every new_group call."""
    if mismatch:
        return None
    made = [[(group, site) for group, site in party.trace.creations if group.name.isdecimal()] for party in chosen]
    at = next((at for at, (ours, theirs) in enumerate(zip(*made, strict=False)) if ours[0] != theirs[0]), None)
    blocked = {party.collective.group for party in chosen if party.collective}
    if at is None or not any(group in blocked for each in made for group, _ in each[at:]):
        return None
    order = sorted((0, 1), key=lambda side: -len(made[side]))
    sides, places = [], []
    for side in order:
        (group, site), ranks = made[side][at], chosen[side].ranks
        places.append(stack_places(site.stack, ranks, "group created here"))
        sides.append(Side(ranks, "new_group", "", f"group {at}, of {name_ranks(group.ranks)}", places[-1][:1]))
    extra, skipper = made[order[0]][at][0], name_ranks(chosen[order[1]].ranks)
    headline = f"{skipper} skipped the creation of the group of {name_ranks(extra.ranks)}"
    if len(made[0]) == len(made[1]):
        headline = f"{name_ranks(chosen[0].ranks)} and {name_ranks(chosen[1].ranks)} create different groups"
    return {
        "headline": f"deadlock: {headline}, so they number their groups differently and never meet",
        "sides": sides,
        "places": most_telling(*places),
        "help": "call new_group on every rank, members or not, with the same arguments and in the same order",
    }
