"""Weighs the evidence: decides the outcome, and puts the root cause first."""

from __future__ import annotations

import math
from dataclasses import replace

from ..errors import RanktraceError
from ..trace.model import Attempt, Failure, Recording
from . import deadlock
from .aftermath import without_aftermath
from .audit import disputed_ways, logged_values
from .crash import crash_finding, describe_failure, failure_finding
from .deaths import deaths
from .messages import open_receives, oversized_message
from .pairing import Pairing, pair_up
from .silent import silent_findings
from .stall import REPORT_AFTER_S, find_stall, stall_finding, whereabouts
from .summary import describe_run
from .verdict import Finding, Verdict, name_ranks
from .waits import Waits, analyse_waits, has_ended


def judge(recording: Recording) -> Verdict:
    decisive = recording.attempt
    stopped = next((launch.stopped for launch in recording.launches if launch.stopped), "")
    outcome, findings, earlier = "", [], []
    for number, attempt in enumerate(recording.attempts):
        ending, found = _judge_attempt(recording, attempt, stopped if attempt is decisive else "")
        found = [replace(finding, attempt=number) for finding in found]
        if attempt is decisive:
            outcome, findings = ending, found
        elif ending == "deadlock" == stopped:  # one of several worlds that ran at the same time
            outcome, findings = ending, found + findings
        elif ending and attempt.world > 1:
            prefix = f"attempt {number + 1} of {len(recording.attempts)}: "
            earlier += [replace(each, severity="warning", headline=prefix + each.headline) for each in found]
        else:
            earlier += [
                each for each in found if each.kind != "crash"
            ]  # The launch's status tells of a lone process's.
    if not outcome:
        outcome, ending_findings = _judge_launches(recording, stopped)
        findings = ending_findings + findings
    findings += earlier + _kept_findings(recording, findings + earlier)
    if decisive.missing and outcome != "crashed":
        findings.append(_missing_finding(decisive))
    findings = [_without_false_hope(finding, decisive) for finding in findings]
    findings.sort(key=lambda finding: finding.severity != "error")
    return describe_run(Verdict(outcome, findings), recording)


def _without_false_hope(finding: Finding, attempt: Attempt) -> Finding:
    strategy = next(filter(None, (trace.process.get("unfixable_strategy") for trace in attempt.traces.values())), None)
    if finding.fixed_by_backend and (disputed := [key for key in finding.keys if disputed_ways(attempt, key)]):
        advice = f"log {disputed[0]!r} with the same sync_dist, reduce_fx, on_step and on_epoch on every rank"
        return replace(finding, fixed_by_backend=False, help=advice)
    if not (finding.fixed_by_backend and strategy):
        return finding
    advice = f"log and read the same keys, in one order, on every rank: the fixed backend does not support {strategy}"
    return replace(finding, fixed_by_backend=False, help=advice)


def lasting_findings(recording: Recording) -> list[Finding]:
    """The findings of a live run that no later event can take back."""
    findings = []
    for number, attempt in enumerate(recording.attempts):
        # Leave out the newest records: other ranks may not have caught up with them.
        horizons = [int(trace.values["time"][-1]) for trace in attempt.traces.values() if len(trace.values)]
        found = _silent(recording, attempt, pair_up(attempt), min(horizons, default=math.inf))
        findings += [replace(finding, marks=[], attempt=number) for finding in found]
    return findings


def _silent(recording: Recording, attempt: Attempt, pairing: Pairing, before: float) -> list[Finding]:
    fix_is_on = any(each.op == "meeting" for trace in attempt.traces.values() for each in trace.signatures)
    fix_is_on |= any(launch.fix for launch in recording.launches)
    return silent_findings(attempt, pairing, logged_values(attempt), before, fix_is_on)


def _judge_attempt(recording: Recording, attempt: Attempt, stopped: str) -> tuple[str, list[Finding]]:
    """The outcome that the traces alone show, which may be none, and the findings."""
    is_decisive, attempt = attempt is recording.attempt, without_aftermath(attempt)
    pairing = pair_up(attempt)
    waits = analyse_waits(attempt, pairing)
    never_came = [each for each in recording.stray_failures if is_decisive and each.rank in attempt.missing]
    outcome, finding, began = _ending(recording, attempt, pairing, waits, stopped, never_came)
    if outcome == "deadlock" and attempt.missing and not recording.from_dumps and finding:
        # With nodes out of sight, the evidence is shown but the verdict is withheld.
        finding = replace(finding, kind="mismatch", headline=finding.headline.replace("deadlock", "mismatch", 1))
        outcome = stopped if stopped in ("timeout", "interrupted", "stalled") else "unknown"
    return outcome, [finding] * bool(finding) + _silent(recording, attempt, pairing, began)  # type: ignore[return-value]


def _ending(
    recording: Recording, attempt: Attempt, pairing: Pairing, waits: Waits, stopped: str, never_came: list[Failure]
) -> tuple[str, Finding | None, float]:
    """The outcome, its finding, and the time from which everything else is a symptom of it."""
    dead = deaths(attempt)
    if never_came and (dead or stopped) and not any(death.failure and death.own for death in dead):
        earliest = min(never_came, key=lambda failure: failure.time)
        return "crashed", failure_finding([earliest.rank or 0], earliest, None), earliest.time
    failed_by_itself = bool(dead) and dead[0].own
    stuck_in = [wait.mismatch for rank in waits.stuck for wait in waits.blocked[rank] if wait.mismatch]
    # A mismatch that was given up on, by a timeout that the script caught, is the script's business.
    harmful = [slot for slot in pairing.mismatches if slot.completed or dead or stuck_in]
    mismatch = min(harmful, key=lambda slot: slot.time, default=None)
    if mismatch and not (failed_by_itself and dead[0].time < mismatch.time):
        crashed = bool(dead) and stopped in ("", "crashed") and not _timed_out(dead[0].time, mismatch.time)
        outcome = "crashed" if crashed else "deadlock" if waits.stuck or dead else ""
        finding, began = deadlock.explain(attempt, waits, mismatch, "deadlock" if outcome == "deadlock" else "mismatch")
        if dead:
            first = dead[0]
            finding.notes.append(
                f"rank {first.trace.rank} then {describe_failure(first.failure, first.trace.exit_status)}"
            )
        elif mismatch.completed:
            finding.notes.append("the backend let these collectives complete, so their results cannot be trusted")
        if outcome or not stopped:
            return outcome, finding, began
    if failed_by_itself:
        return "crashed", crash_finding(attempt, waits, dead), dead[0].time
    for death in dead:
        for failed_in in filter(None, (waits.of(death.trace.rank), *open_receives(death.trace))):
            if oversized := oversized_message(attempt, failed_in):
                return "crashed", oversized, failed_in.start
    if waits.stuck:
        return "deadlock", *deadlock.explain(attempt, waits, None, "deadlock")
    if dead and stopped in ("", "crashed"):
        return "crashed", crash_finding(attempt, waits, dead), dead[0].time
    if stopped not in ("", "crashed") or recording.from_dumps:
        return _unproven(recording, attempt, waits, stopped)
    return "", None, math.inf


def _timed_out(death: int, mismatch: int) -> bool:
    """An abort follows a mismatch at once. Ranks that hung until a timeout were in a deadlock."""
    return death - mismatch > REPORT_AFTER_S * 1e9


def _unproven(recording: Recording, attempt: Attempt, waits: Waits, stopped: str) -> tuple[str, Finding | None, float]:
    stall = find_stall(attempt, waits)
    since = min((waits.blocked[rank][0].collective.start for rank in stall.waiting), default=0) if stall else 0
    last_seen = max((trace.pulse for trace in attempt.traces.values()), default=0)
    # The stop may have caught the ranks between logging a value and hearing of the others'.
    began = min(
        (int(trace.values["time"][-1]) + 1 for trace in attempt.traces.values() if len(trace.values)), default=0
    )
    if recording.from_dumps:
        return ("stalled", stall_finding(attempt, waits, stall, "error"), 0) if stall else ("unknown", None, 0)
    outcome = stopped if stopped in ("stalled", "timeout", "interrupted") else "unknown"
    patience = 1.0 if stopped == "timeout" else REPORT_AFTER_S
    if stall and (stopped == "stalled" or last_seen - since >= patience * 1e9):
        severity = "warning" if stopped == "interrupted" else "error"
        return outcome, stall_finding(attempt, waits, stall, severity), began or math.inf
    return outcome, _timeout_finding(attempt) if stopped == "timeout" else None, began or math.inf


def _timeout_finding(attempt: Attempt) -> Finding:
    sides, places = whereabouts(attempt, [rank for rank, trace in attempt.traces.items() if not has_ended(trace)])
    headline = "timeout: the run reached its time limit with no rank waiting for another"
    advice = "raise --timeout if the run was only slow"
    return Finding("error", "timeout", headline, places=places, help=advice, sides=sides)


def _judge_launches(recording: Recording, stopped: str) -> tuple[str, list[Finding]]:
    """No rank's trace shows a bad ending, so the launchers' records decide."""
    attempt, launches = recording.attempt, recording.launches
    if stopped and stopped != "crashed":
        outcome = stopped if stopped in ("timeout", "interrupted") else "unknown"
        return outcome, [_timeout_finding(attempt)] if stopped == "timeout" else []
    if status := next((launch.status for launch in launches if launch.status), 0):
        failures = [(each.rank, each) for each in recording.stray_failures]
        failures += [
            (None, each.failure)
            for solo in recording.attempts
            for each in solo.traces.values()
            if each.failure and each.failure.fatal
        ]
        # A launcher's own exception only reports its children's, and has no line of the user's in it.
        failures.sort(
            key=lambda each: (not any(frame.user for frame in each[1].stack) and each[0] is None, each[1].time)
        )
        rank, failure = failures[0] if failures else (None, None)
        return "crashed", [failure_finding([] if rank is None else [rank], failure, status)]
    # A node whose own part is over does not wait to hear from the others.
    if not all(launch.ended for launch in launches if recording.read_by in ("", launch.id)):
        return "unknown", []
    traced = any(not trace.process.get("solo") for trace in attempt.traces.values())
    asked_for_one = traced and all(launch.ranks == 1 for launch in launches)
    if attempt.world <= 1 and not asked_for_one and not any(launch.probe_faults for launch in launches):
        return "unknown", [_not_distributed_finding(traced)]
    return "completed", []


def _not_distributed_finding(had_group: bool) -> Finding:
    evidence = "its process group had one rank" if had_group else "no traced process created a process group"
    return Finding(
        "warning",
        "not_distributed",
        f"the script never became distributed: {evidence}",
        help="pass --ranks N, or give the Trainer more than one device",
        notes=["a Python started with -I, -E or -S, or without this PYTHONPATH, runs without the probe"]
        * (not had_group),
    )


def _missing_finding(attempt: Attempt) -> Finding:
    return Finding(
        "warning",
        "missing_ranks",
        f"there is no trace of {name_ranks(attempt.missing)}, out of {attempt.world}",
        help="if they ran on other nodes, put all the nodes' folders together and run ranktrace diagnose on them",
        ranks=attempt.missing,
        notes=["nothing is concluded about them"],
    )


def _kept_findings(recording: Recording, known: list[Finding]) -> list[Finding]:
    try:
        kept = [Finding.from_dict(each) for launch in recording.launches for each in launch.kept_findings]
        return new_findings(kept, known)
    except (TypeError, KeyError):
        raise RanktraceError("the findings kept in this run's launch-*.json are damaged") from None


def new_findings(findings: list[Finding], known: list[Finding]) -> list[Finding]:
    seen = {(each.kind, key) for each in known for key in each.keys or [""]}
    fresh = []
    for finding in findings:
        identities = {(finding.kind, key) for key in finding.keys or [""]}
        if not identities & seen:
            fresh.append(finding)
            seen |= identities
    return fresh
