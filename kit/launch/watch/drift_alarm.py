"""Tells, from a few bytes of each rank's, when the replicas are worth comparing."""

from __future__ import annotations

import contextlib
import math
import time
from pathlib import Path

from ...format import files
from ...reader.fingerprints import read_brief_checks

# Replicas may differ by design. Past this many checks that differ, each look waits for twice as many.
_EVERY_CHECK = 64
_SHARE_OF_TIME, _SPAN_S = 0.05, 10.0  # Reading takes at most this share of any such span.
_SHORTEST_PAUSE_S = 0.03


class DriftAlarm:
    def __init__(self, folder: Path) -> None:
        self._folder = folder / files.TRACE_FOLDER
        self._own: list[Path] = []
        self._others: list[Path] = []
        self._world = 0
        self._seen: list[dict[int, int]] = []
        self._differing: set[int] = set()
        self._next_look, self._rested_at, self._changed_at = 1, 0.0, 0.0
        self._between_checks = math.inf

    def follow(self, traces: list[Path], world: int) -> None:
        """`traces` are those of this node's rank 0, without their suffix."""
        own = [path.with_name(path.name + files.WEIGHTS_SUFFIX) for path in traces]
        if own != self._own:
            self._own, self._others, self._world = own, [], world

    @property
    def pause(self) -> float:
        """How long until it is worth asking again: about the time between two checks."""
        since = time.monotonic() - self._changed_at
        return max(self._between_checks, since / 2, _SHORTEST_PAUSE_S) if self._own else math.inf

    def is_raised(self) -> bool:
        """Whether more checks have differed since it was last raised."""
        began = time.monotonic()
        if began < self._rested_at or not self._own:
            return False
        own = list(map(read_brief_checks, self._own))
        # Another rank may write a check later than rank 0 does, so a new one is compared once more.
        if any(own) and self._seen != own + own:
            if fresh := len(own[0].keys() - (self._seen or [{}])[0].keys()):
                self._between_checks = (began - self._changed_at) / fresh if self._changed_at else 0.0
                self._changed_at = began
            self._seen = own + self._seen[: len(own)]
            self._compare({point: checksum for checks in own for point, checksum in checks.items()})
        self._rested_at = max(self._rested_at, began - _SPAN_S) + (time.monotonic() - began) / _SHARE_OF_TIME
        count = len(self._differing)
        if count < self._next_look:
            return False
        self._next_look = count + 1 if count < _EVERY_CHECK else 2 * count
        return True

    def _compare(self, own: dict[int, int]) -> None:
        if len(self._others) < self._world - 1:
            own_names = {path.name for path in self._own}
            # A spool's files are newer than their copies.
            folders = (self._folder, *(path.parent for path in self._own))
            found = {path.name: path for folder in folders for path in folder.glob("*" + files.WEIGHTS_SUFFIX)}
            others = (path for name, path in found.items() if name not in own_names)
            self._others = sorted(others, key=_changed_at)[1 - self._world :]
        for theirs in map(read_brief_checks, self._others):
            self._differing |= {point for point, checksum in theirs.items() if own.get(point, checksum) != checksum}


def _changed_at(path: Path) -> float:
    with contextlib.suppress(OSError):  # An old attempt's may be removed at any time.
        return path.stat().st_mtime
    return 0.0
