"""Finds the ranks that behaved alike, so that one lane can stand for them all."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable

import numpy as np

from ..model.recording import Attempt
from ..model.trace import Trace
from ..verdict.verdict import Finding
from . import wording


def alike(attempt: Attempt, finding: Finding | None, completed: bool) -> list[list[int]]:
    """Ranks that issued the same collectives for the same purposes, ended the same way, and share a side.

    Which group a collective used does not count, only its size: data-parallel replicas do the same in different groups.
    """
    numbers: dict[Hashable, int] = {}
    odd = set(finding.ranks if finding else ())
    sides = {rank: number for number, side in enumerate(finding.sides if finding else ()) for rank in side.ranks}
    classes: dict[Hashable, list[int]] = {}
    for rank, trace in sorted(attempt.traces.items()):
        behaviour = _behaviour(trace, numbers, completed), rank in odd, sides.get(rank)
        classes.setdefault(behaviour, []).append(rank)
    return list(classes.values())


def most_telling(classes: list[list[int]], finding: Finding | None, limit: int) -> list[list[int]]:
    """At most `limit` classes, in rank order: the odd ones out first, then the marked, then the largest."""
    odd = set(finding.ranks if finding else ())
    marked = {mark.rank for mark in finding.marks} if finding else set()
    by_size = sorted(classes, key=lambda ranks: (marked.isdisjoint(ranks), -len(ranks)))
    suspects = [ranks for ranks in by_size if not odd.isdisjoint(ranks)]
    others = [ranks for ranks in by_size if odd.isdisjoint(ranks)]
    # A fault shows only by contrast, so one lane is kept for the others however many suspects there are.
    return sorted((suspects[: limit - 1] + others + suspects[limit - 1 :])[:limit])


def _behaviour(trace: Trace, numbers: dict[Hashable, int], completed: bool) -> Hashable:
    def number(thing: Hashable) -> int:
        return numbers.setdefault(thing, len(numbers))

    calls = trace.calls
    sites = [number((site.purpose, site.hook, site.user_frames[:1])) for site in trace.sites]
    signatures = [
        number((each.op, len(each.communicator.ranks), each.dtype, _reach(trace, each.peer)))
        for each in trace.signatures
    ]
    fate = wording.fates(calls)
    digest = hashlib.sha256(fate.tobytes())
    digest.update(np.array(sites, np.int32)[calls["site"]].tobytes())
    digest.update(np.array(signatures, np.int32)[calls["signature"]].tobytes())
    digest.update(calls["position"].tobytes())
    digest.update(calls["elements"][fate != wording.FINISHED].tobytes())
    return digest.digest(), wording.ending(trace, fate, completed)


def _reach(trace: Trace, peer: int | None) -> int | None:
    return None if peer is None else peer - trace.rank
