"""Writes the finding for two sets of ranks that are out of step: their lines, their history and their context."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ..format.records import State
from ..model.collective import Collective
from ..verdict.rank_names import name_ranks
from ..verdict.verdict import Finding, Place, Side
from .divergence import Divergence, fork_of, reason_for
from .rank_sets import Cause, RankSet
from .split_models import stage_notes
from .wording import distinct, doing, most_telling, ordinal, place, places_of, plural, side_of, stack_places

_MOST_SIDES = 4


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


def finding_of(kind: str, cause: Cause, chosen: list[RankSet], rest: list[RankSet]) -> Finding:
    ordered = sorted(chosen, key=lambda rank_set: rank_set is not cause.culprit)
    places = [_places(rank_set) for rank_set in ordered]
    if cause.also:
        places.append(places_of(cause.also, ordered[1].ranks)[:1])
    if ordered[0].collective and ordered[1].collective:
        fork = fork_of(ordered[0].collective.site, ordered[1].collective.site) or ()
        for frame, rank_set, own in zip(fork, ordered, places, strict=False):
            if frame.user:
                own.insert(min(1, len(own)), place(frame, rank_set.ranks, "the ranks' paths part here"))
    places[0][:0] = cause.places
    keys = [each.collective.site.key for each in ordered if each.collective and each.collective.site.key]
    if cause.culprit and (cause.culprit.kind != "log" or cause.blames_other):
        keys = []  # The other rank's key is only what it happened to reach next.
    shown = sorted(chosen + rest[: _MOST_SIDES - 2], key=lambda rank_set: rank_set.ranks)
    smaller = min(reversed(ordered) if cause.blames_other else ordered, key=lambda rank_set: len(rank_set.ranks))
    notes = list(cause.notes)
    if len(smaller.ranks) < max(len(rank_set.ranks) for rank_set in chosen):
        notes.insert(0, f"the odd {'ones out are' if smaller.ranks[1:] else 'one out is'} {name_ranks(smaller.ranks)}")
    sides = _without_common_callers([_side(rank_set, cause.sized) for rank_set in shown])
    for side in sides:
        side.places = distinct([each for each in cause.places if each.ranks == side.ranks] + side.places)
    return Finding(
        severity="error",
        kind=kind,
        headline=f"{kind}: {cause.headline}",
        keys=list(dict.fromkeys(keys if cause.keys is None else cause.keys)),
        places=most_telling(*map(distinct, places), *(_places(rank_set)[:1] for rank_set in rest[:2])),
        help=cause.help,
        fixed_by_backend=cause.fixed_by_backend,
        ranks=smaller.ranks,
        sides=sides,
        notes=notes,
    )


def add_history(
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


def add_context(finding: Finding, chosen: list[RankSet]) -> None:
    finding.notes += stage_notes(rank_set.trace for rank_set in chosen)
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
        # The line that started a Trainer is on the stack all along, and shows no progress.
        known = {(each.file, each.line) for each in finding.places + stack_places(collective.site.stack, [], "")}
        if collective.signature.on_device and host and (host[0].file, host[0].line) not in known:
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
