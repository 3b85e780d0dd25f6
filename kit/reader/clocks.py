"""Puts the nodes of an attempt on one clock."""

from __future__ import annotations

import dataclasses
from collections import defaultdict

import numpy as np

from ..format.records import State
from ..model.matches import Matches
from ..model.recording import Attempt
from ..model.trace import Trace

_SAMPLE = 1000


def align_clocks(attempt: Attempt) -> None:
    """Shift each node by the median gap between its ends of matched collectives and the lowest rank's."""
    nodes: dict[tuple[str, str], list[Trace]] = defaultdict(list)
    for trace in attempt.traces.values():
        nodes[trace.process.launch, trace.process.host].append(trace)
    (reference, *_), *others = nodes.values()
    for node in others:
        if offset := _offset(attempt.matches, reference, node[0]):
            for trace in node:
                _shift(trace, -offset)


def _offset(matches: Matches, reference: Trace, trace: Trace) -> int:
    gaps = []
    simultaneous = np.array([signature.traits.ends_together for signature in trace.signatures], bool)
    for communicator in matches.sequences(reference.rank).keys() & matches.sequences(trace.rank).keys():
        ours, theirs = (own.calls[matches.sequence(own.rank, communicator)[-_SAMPLE:]] for own in (reference, trace))
        _, left, right = np.intersect1d(ours["position"], theirs["position"], return_indices=True)
        ours, theirs = ours[left], theirs[right]
        usable = (ours["state"] == State.DONE) & (theirs["state"] == State.DONE) & simultaneous[theirs["signature"]]
        gaps.append((theirs["end"] - ours["end"])[usable])
    every = np.concatenate(gaps) if gaps else np.zeros(0)
    return int(np.median(every)) if len(every) else 0


def _shift(trace: Trace, by: int) -> None:
    ending = trace.exit
    trace.clock_shift = by
    trace.calls["start"] += by
    trace.calls["end"][trace.calls["end"] != 0] += by
    trace.values["time"] += by
    trace.fingerprints.steps["start"] += by
    trace.fingerprints.steps["end"] += by
    trace.fingerprints.weights["time"] += by
    trace.heartbeat.time += by if trace.heartbeat.time else 0
    ending.time += by if ending.time else 0
    ending.killed_at += by if ending.killed_at else 0
    ending.destroyed = {communicator: time + by for communicator, time in ending.destroyed.items()}
    if ending.failure:
        ending.failure = dataclasses.replace(ending.failure, time=ending.failure.time + by)
