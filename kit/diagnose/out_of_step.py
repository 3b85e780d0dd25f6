"""Explains ranks that are out of step: which two to compare, where they parted, and why."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace

from ..model.collective import POINT_TO_POINT, UNPAIRED, Collective
from ..model.matches import Matches
from ..model.recording import Attempt
from ..model.trace import Trace
from ..verdict.verdict import Finding, Mark
from .causes import name_cause
from .disagreements import Slot, requirement, shares
from .divergence import Divergence, find_divergence, reason_for
from .explanation import add_context, add_history, finding_of
from .group_creation import groups_out_of_step
from .rank_sets import RankSet
from .rules.messages import add_message_count
from .waits import Waits


def explain_divergence(attempt: Attempt, waits: Waits, mismatch: Slot | None, kind: str) -> tuple[Finding, int]:
    """The finding, and the time at which the ranks parted. Without a `mismatch`, some ranks must be stuck."""
    first, second = _two_that_differ(mismatch) if mismatch else _two_on_a_cycle(attempt, waits)
    traces = attempt.traces[first], attempt.traces[second]
    now = {each.rank: each for each in mismatch.collectives} if mismatch else {}

    def blocked_in(rank: int) -> Collective | None:
        return now.get(rank) or waits.of(rank)

    divergence = _earliest_divergence(attempt.matches, *traces, mismatch, [blocked_in(first), blocked_in(second)])

    def at_divergence(rank: int) -> Collective | None:
        diverged = divergence and attempt.matches.at(rank, divergence.communicator, divergence.position)
        return diverged or blocked_in(rank)

    rank_sets = _rank_sets(attempt, waits, at_divergence)
    chosen = [_represented_by(rank_sets, trace, at_divergence(trace.rank)) for trace in traces]
    if chosen[0].ranks == chosen[1].ranks:
        chosen = [replace(rank_set, ranks=[rank_set.trace.rank]) for rank_set in chosen]
    chosen.sort(key=lambda rank_set: rank_set.ranks)
    cause = name_cause(chosen[0], chosen[1], divergence.extra if divergence else None)
    rest = [rank_set for rank_set in rank_sets if not {first, second} & set(rank_set.ranks)]
    finding = finding_of(kind, cause, chosen, rest)
    if not mismatch and (skipped := groups_out_of_step(finding, chosen)):
        finding = skipped
    elif divergence:
        add_history(finding, divergence, chosen, blocked_in)
    add_context(finding, chosen)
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
    only_dtypes_differ = len(set(map(requirement, slot.collectives))) == 1 and slot.collectives[0].op != "all_to_all"
    for each in slot.collectives:
        classes[each.signature.dtype if only_dtypes_differ else requirement(each)].append(each.rank)
    if len(classes) == 1:  # An all-to-all: find a sender and a receiver that disagree.
        at = {rank: number for number, rank in enumerate(slot.communicator.ranks)}
        sized = [
            each for each in slot.collectives if len(each.signature.sends) == len(each.signature.receives) == len(at)
        ]
        for sender in sized:
            for receiver in sized:
                (sent, _), (_, expected) = shares(sender.signature), shares(receiver.signature)
                if sender is not receiver and sent[at[receiver.rank]] != expected[at[sender.rank]]:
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
        left = [each for each in absent if each in waits.gone or communicator in attempt.traces[each].exit.destroyed]
        if left:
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
    if any(each and each.op in POINT_TO_POINT for each in blocked):
        return None
    communicators = {
        each.communicator for each in blocked if each and each.op not in UNPAIRED and each.purpose.kind != "meeting"
    }
    mismatched_at = {mismatch.communicator: mismatch.position} if mismatch else {}
    divergences = [
        find_divergence(matches, first, second, communicator, mismatched_at.get(communicator))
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
            alike.setdefault(each and _deed(each), RankSet(trace, [], each)).ranks.append(rank)
    return list(alike.values())


def _deed(own: Collective) -> Hashable:
    signature = own.signature
    return own.communicator, requirement(own), signature.dtype, reason_for(own.site), own.moment, signature.sends


def _represented_by(rank_sets: list[RankSet], trace: Trace, collective: Collective | None) -> RankSet:
    ranks = next((rank_set.ranks for rank_set in rank_sets if trace.rank in rank_set.ranks), [trace.rank])
    return RankSet(trace, ranks, collective)
