"""Works out which collectives of different lanes are paired, and gives paired ones the same column."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Hashable, Iterable

import numpy as np

from ..model.collective import POINT_TO_POINT, UNPAIRED, Communicator
from ..model.recording import Attempt
from ..model.trace import Trace

_CHANNEL_SHIFT = 32


def stand_ins(attempt: Attempt, classes: list[list[int]]) -> dict[Communicator, Communicator]:
    """Maps each group to one that plays the same part. Without it, a folded lane would pair only as its first rank."""
    parents: dict[Communicator, Communicator] = {}

    def root(group: Communicator) -> Communicator:
        while (parent := parents.get(group, group)) is not group and parent != group:
            group = parent
        return group

    for first, *rest in classes:
        model = _groups_by_first_use(attempt, first) if rest else []
        for rank in rest:
            for mine, theirs in zip(_groups_by_first_use(attempt, rank), model, strict=False):
                if root(mine) != root(theirs):
                    parents[root(mine)] = root(theirs)
    for first, *_ in classes:
        own = attempt.matches.sequences(first)
        if len({root(group) for group in own}) < len(own):
            return {}  # Overlapping groups, as in a ring: merging them would pair a rank with itself.
    return {group: root(group) for group in parents}


def _groups_by_first_use(attempt: Attempt, rank: int) -> list[Communicator]:
    return sorted(attempt.matches.sequences(rank), key=lambda group: int(attempt.matches.sequences(rank)[group][0]))


def pair_ids(
    trace: Trace, rows: np.ndarray, channels: dict[Hashable, int], same: dict[Communicator, Communicator]
) -> np.ndarray:
    """A number for each of `rows` that only its counterparts on other ranks share. `channels` is kept across ranks."""
    numbers = []
    for signature in trace.signatures:
        channel: Hashable = same.get(signature.communicator, signature.communicator)
        if signature.op in POINT_TO_POINT and signature.peer is not None and not trace.dropped_calls:
            ends = (trace.rank, signature.peer) if signature.op == "send" else (signature.peer, trace.rank)
            channel = (signature.communicator, ends, signature.tag)
        elif signature.op in UNPAIRED:
            channel = trace.rank
        numbers.append(channels.setdefault(channel, len(channels)))
    signatures = trace.calls["signature"][rows]
    channel_of = np.array(numbers, np.int64)[signatures]
    position = trace.calls["position"][rows].astype(np.int64)
    counted = np.array([signature.op in UNPAIRED for signature in trace.signatures], bool)[signatures]
    position[counted] = _nth_of_its_kind(channel_of[counted])
    return channel_of << _CHANNEL_SHIFT | position


def _nth_of_its_kind(kinds: np.ndarray) -> np.ndarray:
    order = np.argsort(kinds, kind="stable")
    nth = np.empty(len(kinds), np.int64)
    nth[order] = np.arange(len(kinds)) - np.searchsorted(kinds[order], kinds[order])
    return nth


def find(wanted: np.ndarray, among: np.ndarray) -> np.ndarray:
    """The index in `among` of each of `wanted`, or -1."""
    if not len(among):
        return np.full(len(wanted), -1)
    order = np.argsort(among, kind="stable")
    found = order[np.minimum(np.searchsorted(among[order], wanted), len(among) - 1)]
    return np.where(among[found] == wanted, found, -1)


def columns(lanes: Iterable[np.ndarray]) -> list[np.ndarray]:
    """For each lane's pair ids, rising columns, in which pairs line up wherever their order allows it.

    Lanes are added one by one. Pairs already placed are anchors, and each gap between two anchors grows to hold
    whichever side has more in it.
    """
    placed: list[np.ndarray] = []
    known_ids = known_columns = np.zeros(0, np.int64)
    for ids in lanes:
        found = find(ids, known_ids)
        shared = np.flatnonzero(found >= 0)
        anchors = shared[_longest_rise(known_columns[found[shared]])]
        own = np.concatenate([[-1], anchors])
        theirs = np.concatenate([[-1], known_columns[found[anchors]]])
        merged = np.concatenate([[-1], np.cumsum(np.maximum(np.diff(own), np.diff(theirs))) - 1])
        placed = [_shifted(each, theirs, merged) for each in placed]
        placed.append(_shifted(np.arange(len(ids)), own, merged))
        known_columns = np.concatenate([_shifted(known_columns, theirs, merged), placed[-1][found < 0]])
        known_ids = np.concatenate([known_ids, ids[found < 0]])
    return placed


def _shifted(values: np.ndarray, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    return values + (after - before)[np.searchsorted(before, values, side="right") - 1]


def _longest_rise(values: np.ndarray) -> np.ndarray:
    """The indices of a longest strictly rising subsequence. Only crossed pairs need the slow path."""
    if np.all(np.diff(values) > 0):
        return np.arange(len(values))
    tails: list[int] = []
    lengths = np.empty(len(values), np.int64)
    for index, value in enumerate(values.tolist()):
        length = lengths[index] = bisect_left(tails, value)
        tails[length : length + 1] = [value]
    kept, wanted = [], len(tails) - 1
    for index in range(len(values) - 1, -1, -1):
        if lengths[index] == wanted:
            kept.append(index)
            wanted -= 1
    return np.array(kept[::-1])
