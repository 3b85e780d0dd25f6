"""The finding for a reported value that plain arithmetic does not give."""

from __future__ import annotations

from collections import defaultdict

from ...verdict.kinds import WRONG_VALUE
from ...verdict.verdict import Finding, Side
from ..audit import LoggedValue, agree
from ..evidence import Evidence
from ..wording import distinct, or_the_fix, place, plural
from .registry import finds

_MOST_FINDINGS = 5
_BY_METRIC = (
    "log a torchmetrics object in its place, such as a MeanMetric that is updated with the value and its weight"
)


@finds(WRONG_VALUE)
def wrong_values(evidence: Evidence, before: float, known: list[Finding]) -> list[Finding]:
    """A key that a known finding explains gets a note there."""
    wrong: dict[str, list[LoggedValue]] = defaultdict(list)
    for value in evidence.values:
        if value.time < before and value.wrong_on:
            wrong[value.key].append(value)
    for finding in known:
        covered = [wrong.pop(key) for key in finding.keys if key in wrong]
        finding.notes += [_reported_beside_right(each) for each in covered[:4]]
    return _by_reason(list(wrong.values()), evidence.with_fix)


def _reported_beside_right(wrong: list[LoggedValue]) -> str:
    value = next((each for each in wrong if each.stage != "sanity"), wrong[0])
    shown = value.reported[value.wrong_on[0]]
    digits = next((digits for digits in range(6, 17) if f"{shown:.{digits}g}" != f"{value.expected:.{digits}g}"), 17)
    when = f" ({value.when})" if value.when else ""
    return (
        f"{value.name!r} was reported as {shown:.{digits}g}, but the right value is {value.expected:.{digits}g}{when}"
    )


def _by_reason(wrong: list[list[LoggedValue]], fix_is_on: bool) -> list[Finding]:
    """Keys that went wrong for one reason share a finding."""
    by_reason = defaultdict(list)
    for values in wrong:
        by_reason[_floored_rows(values[0])].append(values)
    findings = []
    for reason, keys in by_reason.items():
        value = keys[0][0]
        places = distinct(place(each[0].line, each[0].inputs, "logged here") for each in keys if each[0].line)
        is_mean = value.level == "epoch" and value.reduce == "mean"
        inputs = [
            Side([rank], "logged", value.when, f"a mean of {own:.6g} over {rows:g} rows" if is_mean else f"{own:.6g}")
            for rank, (own, rows) in sorted(value.inputs.items())[:4]
        ]
        inputs.insert(0, Side(sorted(value.inputs), "log", "", "", places[:1]))
        notes = [reason] if reason else []
        notes += [_reported_beside_right(each) for each in keys[1:4]]
        if len(keys[0]) > 1:
            notes.append(f"{plural(len(keys[0]), 'value')} of {value.key!r} are wrong")
        findings.append(
            Finding.of(
                WRONG_VALUE,
                f"wrong value: {_reported_beside_right(keys[0])}",
                keys=[each[0].key for each in keys],
                places=places,
                help="the fixed backend was on, so this is a fault of ranktrace: please report it"
                if fix_is_on
                else or_the_fix(_BY_METRIC),
                fixed_by_backend=not fix_is_on,
                ranks=value.wrong_on,
                sides=inputs,
                notes=notes,
            )
        )
    return findings[:_MOST_FINDINGS]


def _floored_rows(value: LoggedValue) -> str:
    rows, ranks = sum(weight for _, weight in value.inputs.values()), len(value.inputs)
    if value.level != "epoch" or value.reduce != "mean" or value.expected is None or not rows >= ranks:
        return ""
    counted = rows // ranks * ranks
    if counted == rows or not agree(value.value, value.expected * rows / counted, 2 * value.tolerance):
        return ""
    return f"Lightning averages the row counts as integers, so {rows:g} rows over {ranks} ranks counted as {counted:g}"
