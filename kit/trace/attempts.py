"""Sorts traces into the worlds that they belonged to, and puts the nodes of each on one clock."""

from __future__ import annotations

import dataclasses
from collections import defaultdict

import numpy as np

from . import layout
from .model import Attempt, Trace

# These end on all ranks at nearly the same instant. A broadcast or a reduce need not.
_SIMULTANEOUS = ("barrier", "all_reduce", "all_gather", "new_group", "meeting")


def split_attempts(traces: list[Trace]) -> list[Attempt]:
    """A launch's ranks are in one attempt until a rank number comes round again. Nodes' attempts are then joined."""
    by_launch: dict[str, list[Attempt]] = defaultdict(list)
    solo = []
    for trace in sorted(traces, key=lambda trace: trace.process["started"]):
        if trace.process.get("solo"):
            solo.append(Attempt({trace.rank: trace}))
            continue
        attempts = by_launch[trace.process["launch"]]
        home = next((attempt for attempt in reversed(attempts) if _same_world(attempt, trace)), None)
        if home is None or trace.rank in home.traces:
            attempts.append(home := Attempt({}))
        home.traces[trace.rank] = trace
    joined: list[Attempt] = []
    for attempts in sorted(by_launch.values(), key=len, reverse=True):
        # Counting is safe against clock skew. Times decide only where a node missed an attempt.
        by_count = len(attempts) == len(joined)
        for number, attempt in enumerate(attempts):
            options = [joined[number]] if by_count else joined
            fitting = [each for each in options if _can_join(each, attempt)]
            if fitting:
                min(fitting, key=lambda each: abs(_started(each) - _started(attempt))).traces.update(attempt.traces)
            else:
                joined.append(attempt)
    for attempt in joined:
        attempt.traces = dict(sorted(attempt.traces.items()))
    return sorted(solo + joined, key=_started)


def _any_trace(attempt: Attempt) -> Trace:
    return next(iter(attempt.traces.values()))


def _started(attempt: Attempt) -> int:
    return _any_trace(attempt).process["started"]


def _same_world(attempt: Attempt, trace: Trace) -> bool:
    other = _any_trace(attempt)
    return other.world == trace.world and other.process.get("meets_at") == trace.process.get("meets_at")


def _can_join(attempt: Attempt, part: Attempt) -> bool:
    trace = _any_trace(part)
    elsewhere = _any_trace(attempt).process["launch"] != trace.process["launch"]
    return elsewhere and _same_world(attempt, trace) and attempt.traces.keys().isdisjoint(part.traces)


def align_clocks(attempt: Attempt) -> None:
    """Shift each node by the median gap between its ends of matched collectives and the lowest rank's."""
    nodes: dict[tuple[str, str], list[Trace]] = defaultdict(list)
    for trace in attempt.traces.values():
        nodes[trace.process["launch"], trace.process["host"]].append(trace)
    (reference, *_), *others = nodes.values()
    for node in others:
        if offset := _offset(reference, node[0]):
            for trace in node:
                _shift(trace, -offset)


def _offset(reference: Trace, trace: Trace) -> int:
    gaps = []
    simultaneous = np.array([signature.op in _SIMULTANEOUS for signature in trace.signatures], bool)
    for group in reference.streams.keys() & trace.streams.keys():
        ours, theirs = reference.calls[reference.streams[group][-1000:]], trace.calls[trace.streams[group][-1000:]]
        _, left, right = np.intersect1d(ours["position"], theirs["position"], return_indices=True)
        ours, theirs = ours[left], theirs[right]
        usable = (ours["state"] == layout.DONE) & (theirs["state"] == layout.DONE) & simultaneous[theirs["signature"]]
        gaps.append((theirs["end"] - ours["end"])[usable])
    every = np.concatenate(gaps) if gaps else np.zeros(0)
    return int(np.median(every)) if len(every) else 0


def _shift(trace: Trace, by: int) -> None:
    trace.calls["start"] += by
    trace.calls["end"][trace.calls["end"] != 0] += by
    trace.values["time"] += by
    trace.pulse += by if trace.pulse else 0
    trace.exit_time += by if trace.exit_time else 0
    trace.killed_at += by if trace.killed_at else 0
    trace.destroyed = {group: time + by for group, time in trace.destroyed.items()}
    trace.process["clock_shift"] = by
    if trace.failure:
        trace.failure = dataclasses.replace(trace.failure, time=trace.failure.time + by)
