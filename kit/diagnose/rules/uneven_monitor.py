"""The finding for a callback or a scheduler that acts on a value which differs between ranks."""

from __future__ import annotations

from collections import defaultdict

from ...verdict.verdict import Finding, Side
from ..audit import LoggedValue, agree
from ..evidence import Evidence
from ..wording import place


def uneven_monitors(evidence: Evidence, before: float, known: list[Finding]) -> list[Finding]:
    explained = {key for finding in known for key in finding.keys}
    values = [value for value in evidence.values if value.time < before]
    watchers: dict[str, set[str]] = defaultdict(set)
    for trace in evidence.attempt.traces.values():
        for name, watcher in trace.monitors:
            watchers[name].add(watcher)
    findings = []
    for name, by in watchers.items():
        named = [
            value
            for value in values
            if value.stage in ("train", "validate")
            and name in (value.name, value.name.replace(f"{value.key}_epoch", value.key, 1))
        ]
        value = next((each for each in named if each.key not in explained and _differs_by_rank(each)), None)
        if value is None:
            continue
        places = [place(value.line, value.reported, "logged here")] if value.line else []
        shown = sorted(value.reported.items())[:4]
        sides = [Side([rank], "sees", value.when, f"{name} = {seen:.6g}") for rank, seen in shown]
        sides.insert(0, Side(sorted(value.reported), "log", "", "", places))
        who = " and ".join(sorted(by))
        findings.append(
            Finding(
                severity="warning",
                kind="uneven_monitor",
                headline=f"{who} {'monitors' if len(by) == 1 else 'monitor'} {name!r}, which differs between ranks",
                keys=[value.key],
                places=places,
                help=f"log {value.key!r} with sync_dist=True over all ranks, so that every rank acts on the same value",
                ranks=sorted(value.reported),
                sides=sides,
                notes=["each rank decides from its own share of the data"],
            )
        )
    return findings


def _differs_by_rank(value: LoggedValue) -> bool:
    tolerance = max(value.tolerance, 1e-6 * abs(value.value))
    return not all(agree(seen, value.value, tolerance) for seen in value.reported.values())
