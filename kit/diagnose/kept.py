"""Findings that are made while a run goes on, before its rings overwrite the evidence."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import msgspec

from ..errors import RanktraceError
from ..model.recording import Attempt, Recording
from ..verdict.verdict import Finding
from .attempts import silent_findings
from .evidence import Evidence
from .rules.replica_drift import replica_drifts
from .rules.stall import values_known_until


def lasting_findings(recording: Recording, said: list[Finding]) -> list[Finding]:
    """The findings of a live run that no later event can take back. `said` were reported earlier in the run."""
    findings = []
    for number, attempt in enumerate(recording.attempts):
        # Leave out the newest records: other ranks may not have caught up with them.
        found = silent_findings(_live_evidence(recording, attempt), values_known_until(attempt) - 1)
        # An audit that comes late confirms a drift, but no longer sees how it began.
        if _has_lost_weights(recording) and (first := _first_drift(said)):
            found = [first if each.kind == first.kind else each for each in found]
        findings += [replace(finding, marks=[], attempt=number + attempt.removed_before) for finding in found]
    return findings


def drifts_so_far(recording: Recording) -> list[Finding]:
    evidence = (_live_evidence(recording, attempt) for attempt in recording.attempts)
    return [finding for each in evidence for finding in replica_drifts(each, math.inf, [])]


def _live_evidence(recording: Recording, attempt: Attempt) -> Evidence:
    return replace(Evidence.about(recording, attempt), is_live=True)


def _first_drift(findings: list[Finding]) -> Finding | None:
    return next((each for each in findings if each.kind == "replica_drift"), None)


def _has_lost_weights(recording: Recording) -> bool:
    return any(trace.fingerprints.dropped_weights for trace in recording.traces)


def saved_finding(fields: dict[str, Any]) -> Finding:
    try:
        return msgspec.convert(fields, Finding)
    except msgspec.ValidationError:
        raise RanktraceError("the findings kept in this run's launch-*.json are damaged") from None


def with_kept_findings(recording: Recording, findings: list[Finding]) -> list[Finding]:
    kept = [saved_finding(each) for launch in recording.launches for each in launch.kept_findings]
    # A kept finding counts removed attempts too.
    places = {number + attempt.removed_before: number for number, attempt in enumerate(recording.attempts)}
    kept = [replace(finding, attempt=places.get(finding.attempt, 0)) for finding in kept]
    drift = _first_drift(kept)
    # Only the kept one knows how a drift began, once the rings have turned. Until then, the whole run knows better.
    if drift and _has_lost_weights(recording):
        findings = [each for each in findings if each.kind != drift.kind]
    elif drift:
        kept.remove(drift)
    return findings + new_findings(kept, findings)


def new_findings(findings: list[Finding], known: list[Finding]) -> list[Finding]:
    seen = {(each.kind, key) for each in known for key in each.keys or [""]}
    fresh = []
    for finding in findings:
        identities = {(finding.kind, key) for key in finding.keys or [""]}
        if not identities & seen:
            fresh.append(finding)
            seen |= identities
    return fresh
