"""The finding for ranks that are out of step: in a deadlock, or in collectives that cannot work together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace

from ...format.launch import Outcome
from ...format.records import State
from ...model.collective import UNPAIRED, Collective
from ...model.matches import Matches
from ...model.recording import Attempt
from ...model.trace import Trace
from ...verdict.verdict import Finding, Mark, Place, Side, name_ranks
from ..causes import name_cause
from ..disagreements import Slot, requirement
from ..divergence import Divergence, find_divergence, fork_of, reason_for
from ..evidence import Conclusion, Evidence
from ..rank_sets import Cause, RankSet
from ..waits import Waits
from ..wording import distinct, doing, most_telling, ordinal, place, places_of, plural, side_of, stack_places
from .messages import add_message_count
from .stall import REPORT_AFTER_S

_MOST_SIDES = 4


def mismatch(evidence: Evidence) -> Conclusion | None:
    waits, dead, stopped = evidence.waits, evidence.deaths, evidence.stopped
    stuck_in_one = any(wait.mismatch for rank in waits.doomed for wait in waits.blocked[rank]) and waits.stuck
    # A mismatch that was given up on, by a timeout that the script caught, is the script's business.
    harmful = [slot for slot in evidence.disagreements.mismatches if slot.completed or dead or stuck_in_one]
    slot = min(harmful, key=lambda slot: slot.time, default=None)
    if not slot or (dead and dead[0].own and dead[0].time < slot.time):
        return None
    # An abort follows a mismatch at once. Ranks that hung until a timeout were in a deadlock.
    crashed = dead and evidence.ended_by_itself and dead[0].time - slot.time <= REPORT_AFTER_S * 1e9
    outcome = Outcome.CRASHED if crashed else Outcome.DEADLOCK if waits.stuck or dead else None
    if stopped and not outcome:
        return None
    finding, began = _explain(evidence.attempt, waits, slot, "deadlock" if outcome is Outcome.DEADLOCK else "mismatch")
    if dead:
        finding.notes.append(f"rank {dead[0].trace.rank} then {dead[0]}")
    elif slot.completed:
        finding.notes.append("the backend let these collectives complete, so their results cannot be trusted")
    return Conclusion(outcome, finding, began)


def cycle(evidence: Evidence) -> Conclusion | None:
    """Ranks wait for one another, or for one that has left."""
    if not evidence.waits.stuck:
        return None
    return Conclusion(Outcome.DEADLOCK, *_explain(evidence.attempt, evidence.waits, None, "deadlock"))


def _explain(attempt: Attempt, waits: Waits, mismatch: Slot | None, kind: str) -> tuple[Finding, int]:
    """The finding, and the time at which the ranks parted. Without a `mismatch`, some ranks must be stuck."""
    first, second = _two_that_differ(mismatch) if mismatch else _two_on_a_cycle(attempt, waits)
    traces = attempt.traces[first], attempt.traces[second]
    now = {each.rank: each for each in mismatch.collectives} if mismatch else {}

    def blocked_in(rank: int) -> Collective | None:
        return now.get(rank) or waits.of(rank)

    divergence = _earliest_divergence(attempt.matches, *traces, mismatch, [blocked_in(first), blocked_in(second)])

    def at_divergence(rank: int) -> Collective | None:
        return (divergence and attempt.matches.at(rank, divergence.communicator, divergence.position)) or blocked_in(
            rank
        )

    rank_sets = _rank_sets(attempt, waits, at_divergence)
    chosen = [_represented_by(rank_sets, trace, at_divergence(trace.rank)) for trace in traces]
    if chosen[0].ranks == chosen[1].ranks:
        chosen = [replace(rank_set, ranks=[rank_set.trace.rank]) for rank_set in chosen]
    chosen.sort(key=lambda rank_set: rank_set.ranks)
    cause = name_cause(chosen[0], chosen[1], divergence.extra if divergence else None)
    rest = [rank_set for rank_set in rank_sets if not {first, second} & set(rank_set.ranks)]
    finding = _finding(kind, cause, chosen, rest)
    if creation := _groups_out_of_step(chosen, mismatch):
        finding = replace(finding, **creation)
    elif divergence:
        _add_history(finding, divergence, chosen, blocked_in)
    _add_context(finding, chosen)
    for rank_set in chosen:
        if rank_set.collective:
            add_message_count(finding, attempt, rank_set.collective)
    for rank in attempt.traces:
        parted, blocked = at_divergence(rank), waits.of(rank)
        finding.marks += [Mark(rank, parted.index, "parted")] if parted else []
        finding.marks += [Mark(rank, blocked.index, "blocked")] if blocked else []
    times = [rank_set.collective.start for rank_set in chosen if rank_set.collective]
    return finding, min(times, default=0)


def _two_that_differ(slot: Slot) -> tuple[int, int]:
    """The odd one out, and one of the majority."""
    classes: dict[Hashable, list[int]] = defaultdict(list)
    for each in slot.collectives:
        classes[requirement(each)].append(each.rank)
    if len(classes) == 1:  # An all-to-all: find a sender and a receiver that disagree.
        at = {rank: number for number, rank in enumerate(slot.communicator.ranks)}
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
        communicator = wait.collective.communicator
        absent = [each for each in wait.absent if each in attempt.traces]
        if left := [
            each for each in absent if each in waits.gone or communicator in attempt.traces[each].exit.destroyed
        ]:
            return rank, min(left)
        following = min((each for each in absent if each in waits.doomed), default=rank)
        if following in path:
            ring = list(path)[path[following] :]
            edges = list(zip(ring, ring[1:] + ring[:1], strict=True))
            return min(edges, key=lambda edge: waits.blocked[edge[0]][0].collective.purpose.kind == "meeting")
        path[following], rank = len(path), following


def _earliest_divergence(
    matches: Matches, first: Trace, second: Trace, mismatch: Slot | None, blocked: list[Collective | None]
) -> Divergence | None:
    if any(each and each.op in ("send", "recv") for each in blocked):
        return None
    communicators = {
        each.communicator for each in blocked if each and each.op not in UNPAIRED and each.purpose.kind != "meeting"
    }
    divergences = [
        find_divergence(
            matches,
            first,
            second,
            communicator,
            mismatch.position if mismatch and communicator == mismatch.communicator else None,
        )
        for communicator in communicators
        if first.rank in communicator.ranks and second.rank in communicator.ranks
    ]
    return min(filter(None, divergences), key=lambda divergence: divergence.time, default=None)


def _rank_sets(attempt: Attempt, waits: Waits, collective_of: Callable[[int], Collective | None]) -> list[RankSet]:
    """The ranks that are blocked or have left, grouped by what they did."""
    alike: dict[Hashable, RankSet] = {}
    for rank, trace in attempt.traces.items():
        each = collective_of(rank)
        if each or rank in waits.gone or trace.exit.destroyed:
            deed = each and (
                each.communicator,
                requirement(each),
                reason_for(each.site),
                each.moment,
                each.signature.sends,
            )
            alike.setdefault(deed, RankSet(trace, [], each)).ranks.append(rank)
    return list(alike.values())


def _represented_by(rank_sets: list[RankSet], trace: Trace, collective: Collective | None) -> RankSet:
    ranks = next((rank_set.ranks for rank_set in rank_sets if trace.rank in rank_set.ranks), [trace.rank])
    return RankSet(trace, ranks, collective)


def _side(rank_set: RankSet, sized: bool) -> Side:
    if rank_set.collective:
        return side_of(rank_set.collective, rank_set.ranks, sized)
    return Side(rank_set.ranks, "left", detail="without issuing it", places=_places(rank_set)[:1])


def _without_common_callers(sides: list[Side]) -> list[Side]:
    common = set.intersection(*({each.label for each in side.places[1:]} for side in sides))
    return [
        replace(side, places=side.places[:1] + [each for each in side.places[1:] if each.label not in common])
        for side in sides
    ]


def _places(rank_set: RankSet) -> list[Place]:
    if rank_set.collective:
        return places_of(rank_set.collective, rank_set.ranks)
    last = rank_set.trace.exit.failure or rank_set.trace.exit.left_at
    return stack_places(last.stack, rank_set.ranks, "left here") if last else []


def _finding(kind: str, cause: Cause, chosen: list[RankSet], rest: list[RankSet]) -> Finding:
    ordered = sorted(chosen, key=lambda rank_set: rank_set is not cause.culprit)
    places = [_places(rank_set) for rank_set in ordered]
    if cause.also:
        places.append(places_of(cause.also, ordered[1].ranks)[:1])
    if ordered[0].collective and ordered[1].collective:
        fork = fork_of(ordered[0].collective.site, ordered[1].collective.site) or ()
        for frame, rank_set, own in zip(fork, ordered, places, strict=False):
            if frame.user:
                own.insert(min(1, len(own)), place(frame, rank_set.ranks, "the ranks' paths part here"))
    keys = [
        rank_set.collective.site.key for rank_set in ordered if rank_set.collective and rank_set.collective.site.key
    ]
    if cause.culprit and (
        cause.culprit.kind != "log" or cause.blames_other
    ):  # The other rank's key is only what it happened to reach next.
        keys = []
    shown = sorted(chosen + rest[: _MOST_SIDES - 2], key=lambda rank_set: rank_set.ranks)
    smaller = min(ordered[:: -1 if cause.blames_other else 1], key=lambda rank_set: len(rank_set.ranks))
    notes = list(cause.notes)
    if len(smaller.ranks) < max(len(rank_set.ranks) for rank_set in chosen):
        notes.insert(0, f"the odd {'ones out are' if smaller.ranks[1:] else 'one out is'} {name_ranks(smaller.ranks)}")
    return Finding(
        severity="error",
        kind=kind,
        headline=f"{kind}: {cause.headline}",
        keys=list(dict.fromkeys(keys)),
        places=most_telling(*map(distinct, places), *(_places(rank_set)[:1] for rank_set in rest[:2])),
        help=cause.help,
        fixed_by_backend=cause.fixed_by_backend,
        ranks=smaller.ranks,
        sides=_without_common_callers([_side(rank_set, cause.sized) for rank_set in shown]),
        notes=notes,
    )


def _add_history(
    finding: Finding, divergence: Divergence, chosen: list[RankSet], blocked_in: Callable[[int], Collective | None]
) -> None:
    """Say how long the ranks agreed, and where they ended up if that is somewhere else."""
    paired = bool(divergence.first and divergence.second) and all(
        each and each.state == State.DONE for each in (divergence.first, divergence.second)
    )
    # Position 0 is the group's creation.
    agreed = f"the ranks agree for {plural(max(divergence.position - 1, 0), 'collective')}"
    if paired and divergence.first:
        what = "barriers" if divergence.first.op == "barrier" else "collectives"
        agreed += f"; at the {ordinal(divergence.position)}, two unrelated {what} paired up"
    finding.notes.append(agreed)
    later = []
    for rank_set in chosen:
        parted, blocked = rank_set.collective, blocked_in(rank_set.trace.rank)
        if not parted or not blocked or parted.index == blocked.index:
            continue
        if (reason_for(parted.site), parted.moment) == (reason_for(blocked.site), blocked.moment):
            # Logging and metrics open with a barrier. The op after it says more.
            for side in finding.sides:
                side.op = blocked.op if side.ranks == rank_set.ranks else side.op
        else:
            where = f" ({blocked.where})" if blocked.where else ""
            later.append(f"{name_ranks(rank_set.ranks)} {doing(blocked)}{where}")
            finding.places = distinct(finding.places[:4] + places_of(blocked, rank_set.ranks)[:1] + finding.places[4:])
    if later:
        finding.notes.append(f"they drifted on, and ended with {' and '.join(later)}")


def _add_context(finding: Finding, chosen: list[RankSet]) -> None:
    for rank_set in chosen:
        collective, trace = rank_set.collective, rank_set.trace
        if not collective:
            continue
        if error := collective.site.handling:
            finding.notes.append(
                f"{name_ranks(rank_set.ranks)} issued it while handling {error.kind}: {error.message:.200}"
            )
            finding.places = distinct(stack_places(error.stack, rank_set.ranks, "raised here")[:1] + finding.places)
        host = stack_places(trace.heartbeat.whereabouts.stack, rank_set.ranks, "")
        if collective.signature.on_device and host and host[0].line not in [each.line for each in finding.places]:
            finding.notes.append(
                f"the host of {name_ranks(rank_set.ranks)} ran ahead of its GPU, as far as {host[0].label}"
            )
    for rank_set in chosen:  # Lightning's own collectives have only the line that started the Trainer.
        if rank_set.collective and not any(rank_set.trace.rank in each.ranks for each in finding.places):
            started = stack_places(rank_set.collective.site.stack, rank_set.ranks, "running here")
            finding.places = distinct(finding.places + started[:1])
            for side in finding.sides:
                if side.ranks == rank_set.ranks and rank_set.moment.run > min(each.moment.run for each in chosen):
                    side.places = started[:1]


def _groups_out_of_step(chosen: list[RankSet], mismatch: Slot | None) -> dict | None:
    """Groups are matched by the order of their creation, so every rank must make every new_group call."""
    if mismatch:
        return None
    made = [
        [(communicator, site) for communicator, site in rank_set.trace.creations if communicator.name.isdecimal()]
        for rank_set in chosen
    ]
    at = next((at for at, (ours, theirs) in enumerate(zip(*made, strict=False)) if ours[0] != theirs[0]), None)
    blocked = {rank_set.collective.communicator for rank_set in chosen if rank_set.collective}
    if at is None or not any(communicator in blocked for each in made for communicator, _ in each[at:]):
        return None
    order = sorted((0, 1), key=lambda side: -len(made[side]))
    sides, places = [], []
    for side in order:
        (communicator, site), ranks = made[side][at], chosen[side].ranks
        places.append(stack_places(site.stack, ranks, "group created here"))
        sides.append(Side(ranks, "new_group", "", f"group {at}, of {name_ranks(communicator.ranks)}", places[-1][:1]))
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
