"""The finding for a rank that failed: how it ended, and what the others were doing."""

from __future__ import annotations

import signal

from ...format.launch import Outcome
from ...format.loops import UnusedEntry
from ...frameworks.purposes import cure_for_error, cures_for
from ...model.collective import UNPAIRED, Failure
from ...model.recording import Attempt
from ...model.trace import Trace
from ...verdict.verdict import Finding, Mark, Side, name_ranks
from ..audit import disputed_ways
from ..endings import Ending, describe_failure, last_known_stack
from ..evidence import Conclusion, Evidence
from ..split_models import stage_notes
from ..waits import Waits
from ..wording import (
    distinct,
    doing,
    first_names,
    library_call,
    or_the_fix,
    place,
    side_of,
    stack_places,
    verb,
    worth_showing,
)
from .stall import whereabouts


def failed_before_meeting(evidence: Evidence) -> Conclusion | None:
    dead = evidence.deaths
    if not evidence.never_came or not (dead or evidence.stopped) or any(each.failure and each.own for each in dead):
        return None
    earliest = min(evidence.never_came, key=lambda failure: failure.time)
    finding = failure_finding([] if earliest.rank is None else [earliest.rank], earliest, None)
    if killed := [each.trace.rank for each in dead if each.was_killed]:
        finding.notes.append(f"{name_ranks(killed)} ended only because of that")
    return Conclusion(Outcome.CRASHED, finding, earliest.time)


def failed_by_itself(evidence: Evidence) -> Conclusion | None:
    return _crash(evidence) if evidence.deaths and evidence.deaths[0].own else None


def collective_failed(evidence: Evidence) -> Conclusion | None:
    """No rank had a fault of its own, so a collective timed out or lost its connection."""
    return _crash(evidence) if evidence.deaths and evidence.ended_by_itself else None


def failure_finding(ranks: list[int], failure: Failure | None, status: int | None) -> Finding:
    where = failure.where if failure else ""
    places = distinct(stack_places(failure.stack, ranks, "failed here")) if failure else []
    detail = library_call(failure.stack) if failure else ""
    advice = "mend this error first; the rank's log has its whole output"
    if status == -signal.SIGKILL and not failure:
        advice = "something outside the job killed it: look for the out-of-memory killer or the scheduler's limits"
    elif status == -signal.SIGTERM and not failure:
        advice = "something asked it to end: look for pre-emption or the scheduler's time limit"
    return Finding(
        severity="error",
        kind="crash",
        headline=f"crash: {name_ranks(ranks)} {describe_failure(failure, status)}",
        places=places,
        help=advice,
        ranks=ranks,
        sides=[Side(ranks, "failed", where, detail, worth_showing(places))] if places or where else [],
    )


def _crash(evidence: Evidence) -> Conclusion:
    attempt, waits, dead = evidence.attempt, evidence.waits, evidence.deaths
    first = dead[0]
    trace, failure = first.trace, first.failure

    def error_of(death: Ending) -> tuple:
        return death.own, death.failure and (death.failure.kind, death.failure.stack[-1:])

    ranks = sorted(death.trace.rank for death in dead if failure and first.own and error_of(death) == error_of(first))
    finding = failure_finding([trace.rank], failure, trace.exit.status)
    if len(ranks) > 1:
        finding.notes.append(f"{name_ranks(set(ranks) - {trace.rank})} then failed on the same line")
    if not failure:
        finding.places = distinct(stack_places(last_known_stack(trace)[1], [trace.rank], "last seen here"))
    if failure:
        finding.help = cure_for_error(failure, cures_for(trace)) or finding.help
        finding.notes += stage_notes([trace])
        _add_unused_parameters(finding, trace, failure)
        _add_missing_key(finding, attempt, trace, failure)
        _add_disputed_key(finding, attempt, failure)
    victims = [death.trace.rank for death in dead[1:] if not death.own]
    if victims and first.own:
        finding.notes.append(f"{name_ranks(victims)} ended only because of that")
    _add_waiting_ranks(finding, attempt, waits, first)
    return Conclusion(Outcome.CRASHED, finding, first.time)


def _add_unused_parameters(finding: Finding, trace: Trace, failure: Failure) -> None:
    """DDP notices them in the next forward pass, and names none."""
    unused = trace.fingerprints.of(UnusedEntry)
    if not unused or "find_unused_parameters" not in failure.message:
        return
    shown = first_names([repr(name) for name in unused[-1].names])
    finding.headline = f"crash: {shown} got no gradient on rank {trace.rank}, so DDP raised in its next forward pass"
    finding.help = f"{cures_for(trace).unused}; or remove what the loss does not use, or freeze it before DDP wraps it"


def _add_missing_key(finding: Finding, attempt: Attempt, trace: Trace, failure: Failure) -> None:
    """An error that quotes a key which only other ranks logged is about that key."""
    own = {key.name for key in trace.keys if key.line}
    for other in attempt.traces.values():
        for key in other.keys:
            names = {key.reported_name(level) for level in ("", "step", "epoch")}
            quoted = any(f"{mark}{name}{mark}" in failure.message for name in names for mark in "'\"`")
            if key.line and key.name not in own and quoted and key.name not in finding.keys:
                finding.keys.append(key.name)
                finding.places = distinct([place(key.line, [other.rank], "logged here"), *finding.places])
                finding.sides.append(Side([other.rank], "logged", key.hook, repr(key.name), finding.places[:1]))
                finding.notes.append(f"rank {other.rank} logs {key.name!r}, but rank {trace.rank} never did")
                finding.fixed_by_backend = key.synced
                edit = f"log {key.name!r} on every rank"
                finding.help = or_the_fix(edit) if key.synced else f"{edit}, with the same value"


def _add_disputed_key(finding: Finding, attempt: Attempt, failure: Failure) -> None:
    """The fixed backend refuses a key that ranks log in different ways, and quotes it."""
    names = {key.name for trace in attempt.traces.values() for key in trace.keys if repr(key.name) in failure.message}
    for name in sorted(names):
        if ways := disputed_ways(attempt, name):
            finding.keys = list(dict.fromkeys([*finding.keys, name]))
            lines = [place(key.line, [rank], "logged here") for rank, key in ways if key.line]
            finding.places = distinct(lines + finding.places)
            finding.sides += [Side(each.ranks, "logged", "", repr(name), [each]) for each in distinct(lines)]
            finding.help = f"log {name!r} with the same options on every rank"


def _add_waiting_ranks(finding: Finding, attempt: Attempt, waits: Waits, first: Ending) -> None:
    alike: dict[tuple, list[int]] = {}
    for rank in waits.blocked:
        if (collective := waits.of(rank)) and (rank != first.trace.rank or not first.own):
            alike.setdefault((collective.communicator, collective.position, collective.op), []).append(rank)
            finding.marks.append(Mark(rank, collective.index, "blocked"))
    for ranks in list(alike.values())[:2]:
        collective = waits.blocked[ranks[0]][0].collective
        if first.trace.rank in ranks:  # The collective is where it failed.
            finding.sides = [side for side in finding.sides if side.op != "failed"]
        finding.sides.append(side_of(collective, ranks))
        finding.places = distinct(finding.places + finding.sides[-1].places[:1])
    if first.own or not (collective := waits.of(first.trace.rank)):
        return
    paired = [] if collective.op in UNPAIRED else attempt.matches.paired(collective.communicator, collective.position)
    came_after = {each.rank for each in paired if each.start > first.time and each.rank != collective.rank}
    traced = set(attempt.complete)
    late = sorted(traced & (waits.blocked[collective.rank][0].absent | came_after))
    if not late:
        finding.help = "its collective failed with no fault in these traces: look at the other nodes and the network"
        return
    finding.notes.append(f"it was {doing(collective)}, and {verb(late, 'was', 'were')} not there yet")
    finding.help = "find what kept those ranks, or give the group a longer timeout"
    # The late ranks may themselves have been waiting, in another group.
    awaited = traced.intersection(frozenset().union(*{wait.absent for wait, *_ in waits.blocked.values()}))
    outside = sorted(awaited - waits.blocked.keys() - waits.gone)
    finding.ranks = outside or late
    finding.headline = (
        f"crash: {name_ranks(finding.ranks)} did not come to a collective in time, so rank {first.trace.rank} {first}"
    )
    sides, places = whereabouts(attempt, outside)
    finding.sides += sides
    finding.places = distinct(places[:3] + finding.places)
