"""Findings that are made while a run goes on, before its rings overwrite the evidence."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import msgspec

from ..errors import RanktraceError
from ..model.recording import Recording
from ..verdict.verdict import Finding
from .attempts import silent_findings
from .evidence import Evidence
from .rules.stall import values_known_until


def lasting_findings(recording: Recording) -> list[Finding]:
    """The findings of a live run that no later event can take back."""
    findings = []
    for number, attempt in enumerate(recording.attempts):
        # Leave out the newest records: other ranks may not have caught up with them.
        found = silent_findings(Evidence.about(recording, attempt), values_known_until(attempt) - 1)
        findings += [replace(finding, marks=[], attempt=number) for finding in found]
    return findings


def saved_finding(fields: dict[str, Any]) -> Finding:
    try:
        return msgspec.convert(fields, Finding)
    except msgspec.ValidationError:
        raise RanktraceError("the findings kept in this run's launch-*.json are damaged") from None


def kept_findings(recording: Recording, known: list[Finding]) -> list[Finding]:
    return new_findings([saved_finding(each) for launch in recording.launches for each in launch.kept_findings], known)


def new_findings(findings: list[Finding], known: list[Finding]) -> list[Finding]:
    seen = {(each.kind, key) for each in known for key in each.keys or [""]}
    fresh = []
    for finding in findings:
        identities = {(finding.kind, key) for key in finding.keys or [""]}
        if not identities & seen:
            fresh.append(finding)
            seen |= identities
    return fresh
