"""Findings for values that are wrong although every collective completed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from ..trace import layout
from ..trace.model import Attempt, Collective, Group, Key, Moment
from .audit import LoggedValue, agree, scope_of
from .pairing import Pairing, Slot, value_carried
from .verdict import Finding, Mark, Side, name_ranks
from .wording import USE_THE_FIX, distinct, doing, most_telling, place, places_of, plural, side_of, verb

_MOST_PER_KIND = 5


def silent_findings(
    attempt: Attempt, pairing: Pairing, values: list[LoggedValue], before: float, fix_is_on: bool
) -> list[Finding]:
    """`before` is when a louder fault began: whatever went wrong after it is only its symptom."""
    findings = _crossings(attempt, [slot for slot in pairing.crossings if slot.time < before], before)
    findings += [_different_reductions(slot) for slot in pairing.reductions[:1] if slot.time < before]
    findings += _discarded_updates(attempt, before)
    wrong: dict[str, list[LoggedValue]] = defaultdict(list)
    for value in values:
        if value.time < before and value.wrong_on:
            wrong[value.key].append(value)
    for finding in findings:
        covered = [wrong.pop(key) for key in finding.keys if key in wrong]
        finding.notes += [_reported_beside_right(each) for each in covered[:4]]
    findings += _wrong_values(list(wrong.values()), fix_is_on)
    explained = {key for finding in findings for key in finding.keys}
    return findings + _uneven_monitors(attempt, [value for value in values if value.time < before], explained)


def _classes(slot: Slot, describe: Hashable) -> list[list[Collective]]:
    classes = defaultdict(list)
    for each in slot.collectives:
        classes[each.signature.reduce if describe == "reduce" else value_carried(each.site)].append(each)
    return list(classes.values())


def _slot_finding(kind: str, headline: str, classes: list[list[Collective]], advice: str) -> Finding:
    shown = [(same[0], [each.rank for each in same]) for same in classes[:4]]
    return Finding(
        severity="error",
        kind=kind,
        headline=f"wrong value: {headline}",
        places=most_telling(*(places_of(each, ranks) for each, ranks in shown)),
        help=advice,
        ranks=min((ranks for _, ranks in shown), key=len),
        sides=[side_of(each, ranks) for each, ranks in shown],
        marks=[Mark(each.rank, each.index, "parted") for same in classes for each in same],
    )


def _crossings(attempt: Attempt, slots: list[Slot], before: float) -> list[Finding]:
    """One finding for each set of keys that were mixed with one another."""
    findings: list[tuple[set[Hashable], Finding]] = []
    for slot in slots:
        classes = _classes(slot, "value")
        carried = {value_carried(same[0].site) for same in classes} - {None}
        kinds = [same[0].purpose.kind for same in classes]
        # A rank may shadow another's metric with collectives of its own, on purpose.
        if not slot.completed or ("log" not in kinds and set(kinds) != {"metric"}):
            continue
        keys = [same[0].site.key for same in classes if same[0].site.key]
        if known := next((each for each in findings if each[0] & carried or set(keys) & set(each[1].keys)), None):
            known[0].update(carried)
            known[1].keys = list(dict.fromkeys(known[1].keys + keys))
        elif len(findings) < _MOST_PER_KIND:
            finding = _crossing(attempt, slot, classes, before)
            finding.keys = list(dict.fromkeys(keys))
            findings.append((carried, finding))
    return [finding for _, finding in findings]


def _crossing(attempt: Attempt, slot: Slot, classes: list[list[Collective]], before: float) -> Finding:
    def subject(same: list[Collective]) -> str:
        site = same[0].site
        name = repr(site.key) if site.key else site.attribute or site.metric or f"own {same[0].op}"
        if site.key and all(other[0].site.key == site.key for other in classes):
            name += f" for the {site.level}"
        if not site.key and not site.metric and same[0].purpose.kind != "script":
            name = f"{same[0].op} ({doing(same[0])})"
        return f"the script's {name} on {ranks(same)}" if name.startswith("own ") else f"{name} on {ranks(same)}"

    def ranks(same: list[Collective]) -> str:
        return name_ranks(each.rank for each in same)

    kinds = {same[0].purpose.kind for same in classes}
    cured = "log" in kinds and (kinds == {"log"} or _agree_without_logging(attempt, slot.group, before))
    advice = USE_THE_FIX if cured else "issue these in the same order on every rank"
    kind = "crossed_keys" if kinds in ({"log"}, {"metric"}) else "crossed_collective"
    finding = _slot_finding(kind, f"{subject(classes[0])} was reduced with {subject(classes[1])}", classes, advice)
    finding.fixed_by_backend = cured
    finding.notes.append("collectives pair up by position, not by name, so each rank got a mix of the two")
    return finding


def _agree_without_logging(attempt: Attempt, group: Group, before: float) -> bool:
    """The fixed backend takes logging out of the group. That cures only if what remains pairs up."""
    remains = set()
    for trace in attempt.members(group):
        calls = trace.calls[trace.streams.get(group, np.zeros(0, int))]
        logging = np.array([site.purpose.kind == "log" for site in trace.sites], bool)
        calls = calls[~logging[calls["site"]] & (calls["start"] < before)]
        remains.add(tuple(trace.signatures[signature].op for signature in calls["signature"].tolist()))
    return len(remains) == 1 or any(trace.dropped_calls for trace in attempt.members(group))


def _different_reductions(slot: Slot) -> Finding:
    classes = _classes(slot, "reduce")
    uses = [f"{verb([each.rank for each in same], 'asks', 'ask')} for {same[0].signature.reduce}" for same in classes]
    headline = f"in one {classes[0][0].op}, {' but '.join(uses[:2])}"
    finding = _slot_finding("different_reductions", headline, classes, "use the same reduction on every rank")
    finding.keys = list({each.site.key: None for each in slot.collectives if each.site.key})
    return finding


def _when(value: LoggedValue) -> str:
    loop = "" if value.stage in ("train", "") else f"{value.stage.replace('validate', 'validation')} "
    parts = [f"epoch {value.epoch}"] * (value.epoch >= 0) + [f"{loop}step {value.step}"] * bool(value.step)
    return ", ".join(parts) or loop.strip()


def _reported_beside_right(wrong: list[LoggedValue]) -> str:
    value = next((each for each in wrong if each.stage != "sanity"), wrong[0])
    shown = value.reported[value.wrong_on[0]]
    digits = next((digits for digits in range(6, 17) if f"{shown:.{digits}g}" != f"{value.expected:.{digits}g}"), 17)
    when = f" ({_when(value)})" if _when(value) else ""
    return (
        f"{value.name!r} was reported as {shown:.{digits}g}, but the right value is {value.expected:.{digits}g}{when}"
    )


def _wrong_values(wrong: list[list[LoggedValue]], fix_is_on: bool) -> list[Finding]:
    """Keys that went wrong for one reason share a finding."""
    by_reason = defaultdict(list)
    for values in wrong:
        by_reason[_floored_rows(values[0])].append(values)
    findings = []
    for reason, keys in by_reason.items():
        value = keys[0][0]
        places = distinct(place(each[0].line, each[0].inputs, "logged here") for each in keys if each[0].line)
        inputs = [
            Side(
                [rank],
                "logged",
                _when(value),
                f"{own:.6g}" + f" over {rows:g} rows" * (value.level == "epoch" and value.reduce == "mean"),
            )
            for rank, (own, rows) in sorted(value.inputs.items())[:4]
        ]
        inputs.insert(0, Side(sorted(value.inputs), "log", "", "", places[:1]))
        notes = [reason] * bool(reason) + [_reported_beside_right(each) for each in keys[1:4]]
        if len(keys[0]) > 1:
            notes.append(f"{plural(len(keys[0]), 'value')} of {value.key!r} are wrong")
        findings.append(
            Finding(
                severity="error",
                kind="wrong_value",
                headline=f"wrong value: {_reported_beside_right(keys[0])}",
                keys=[each[0].key for each in keys],
                places=places,
                help="the fixed backend was on, so this is a fault of ranktrace: please report it"
                if fix_is_on
                else USE_THE_FIX,
                fixed_by_backend=not fix_is_on,
                ranks=value.wrong_on,
                sides=inputs,
                notes=notes,
            )
        )
    return findings[:_MOST_PER_KIND]


def _floored_rows(value: LoggedValue) -> str:
    rows, ranks = sum(weight for _, weight in value.inputs.values()), len(value.inputs)
    if value.level != "epoch" or value.reduce != "mean" or value.expected is None or not rows >= ranks:
        return ""
    counted = rows // ranks * ranks
    if counted == rows or not agree(value.value, value.expected * rows / counted, 2 * value.tolerance):
        return ""
    return f"Lightning averages the row counts as integers, so {rows:g} rows over {ranks} ranks counted as {counted:g}"


def _discarded_updates(attempt: Attempt, before: float) -> list[Finding]:
    """A logged Metric is computed lazily, so a reset that comes first throws its updates away."""
    found: dict[tuple[str, str], tuple[Key, Key, Moment, set[int]]] = {}
    for trace in attempt.traces.values():
        if not (trace.values["kind"] == layout.RESET).any():
            continue
        uncomputed: dict[tuple, Key] = {}
        resets: dict[tuple, tuple[Key, Key, Moment]] = {}
        for record in trace.values[trace.values["time"] < before]:
            key, moment = trace.keys[record["key"]], Moment.of(record)
            slot = (key.hook, key.name, key.loader, scope_of(moment))
            if record["kind"] == layout.LOGGED:
                uncomputed[slot] = key
            elif record["kind"] == layout.RESET and slot in uncomputed:
                resets.setdefault(slot, (uncomputed[slot], key, moment))
            elif record["kind"] == layout.REPORTED_EPOCH:
                uncomputed.pop(slot, None)
                if (reset := resets.pop(slot, None)) and moment.stage != layout.SANITY:
                    found.setdefault((key.hook, key.name), (*reset, set()))[3].add(trace.rank)
    return [_reset_finding(*each) for each in list(found.values())[:_MOST_PER_KIND]]


def _reset_finding(logged: Key, reset: Key, moment: Moment, ranks: set[int]) -> Finding:
    cured = not moment.current_step
    lines = ((reset.line, "reset here"), (logged.line, "logged here"))
    places = distinct(place(line, ranks, note) for line, note in lines if line)
    by_hand = "drop the reset: Lightning resets a logged metric itself, after computing it"
    return Finding(
        severity="error" if cured else "warning",
        kind="metric_reset",
        headline=f"wrong value: {name_ranks(ranks)} reset {logged.metric} before {logged.name!r} was computed from it",
        keys=[logged.name],
        places=places,
        help=f"{USE_THE_FIX}; or {by_hand}" if cured else by_hand,
        fixed_by_backend=cured,
        ranks=sorted(ranks),
        sides=[Side(sorted(ranks), "reset", str(moment), "", places)],
        notes=[f"the updates that {name_ranks(ranks)} had made until then are missing from the reported value"],
    )


def _uneven_monitors(attempt: Attempt, values: list[LoggedValue], explained: set[str]) -> list[Finding]:
    watchers: dict[str, set[str]] = defaultdict(set)
    for trace in attempt.traces.values():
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
        sides = [Side([rank], "sees", _when(value), f"{seen:.6g}") for rank, seen in sorted(value.reported.items())[:4]]
        sides.insert(0, Side(sorted(value.reported), "log", "", "", places))
        who = " and ".join(sorted(by))
        findings.append(
            Finding(
                severity="warning",
                kind="uneven_monitor",
                headline=f"{who} monitor{'s' * (len(by) == 1)} {name!r}, which differs between ranks",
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
