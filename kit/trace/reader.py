"""Reads one rank's trace, while it is being written or afterwards. A damaged trace is read up to the damage."""

from __future__ import annotations

import contextlib
import json
import os
import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ..errors import RanktraceError
from . import layout
from .model import CALL_DTYPE, VALUE_DTYPE, Failure, Moment, Site, Trace
from .table import DAMAGE, Table, parse_stack

_PULSE = layout.packer(layout.PULSE)


class UnreadableTraceError(Exception):
    pass


class _Ring(NamedTuple):
    records: np.ndarray
    dropped: int
    header: bytes
    cut: bool


def check_format(number: Any, where: Path) -> None:
    if type(number) is int and number > layout.FORMAT:
        raise RanktraceError(f"{where} has format {number}, newer than this ranktrace's {layout.FORMAT}: upgrade it")


class TraceReader:
    def __init__(self, table: Path, pool: dict[Any, Any]) -> None:
        self.path = table
        self._calls = str(table.with_suffix(layout.CALLS_SUFFIX))
        self._table = Table(table, pool)

    def read(self, tail: int | None = None, values: int | None = None, until: dict[str, int] | None = None) -> Trace:
        """Read the last `tail` collectives and `values` values, or all. `until` says when each launch was stopped."""
        table = self._table
        try:
            # Records first: the table entries that they refer to were written before them.
            calls = _read_ring(self.path.with_suffix(layout.CALLS_SUFFIX), CALL_DTYPE, tail)
            logged = _read_ring(self.path.with_suffix(layout.VALUES_SUFFIX), VALUE_DTYPE, values)
            table.catch_up()
        except OSError as error:
            raise UnreadableTraceError(f"{Path(error.filename or self.path).name}: {error.strerror}") from None
        if "format" not in table.process:
            raise UnreadableTraceError(f"{self.path.name} does not say which rank it belongs to")
        check_format(table.process["format"], self.path)
        trace = Trace(
            rank=table.process["rank"],
            world=table.process["world"],
            calls=_valid_part(calls.records, site=len(table.sites), signature=len(table.signatures), state=6),
            values=_valid_part(logged.records, key=len(table.keys)),
            sites=list(table.sites),
            signatures=list(table.signatures),
            keys=list(table.keys),
            dropped_calls=calls.dropped,
            dropped_values=logged.dropped,
            creations=list(table.creations),
            monitors=list(table.monitors),
            process={**table.process, "stem": str(self.path.with_suffix(""))},
            limits=list(table.limits),
        )
        lost = len(trace.calls) < len(calls.records) or len(trace.values) < len(logged.records)
        if calls.header[layout.FAULT_OFFSET]:
            trace.incomplete = "the probe stopped recording"
        elif table.damage or calls.cut or logged.cut or lost:
            trace.incomplete = table.damage or "its files are cut off or damaged"
        self._add_pulse(trace, calls.header)
        self._add_ending(trace, (until or {}).get(table.process["launch"]))
        return trace

    def flags(self) -> int:
        with contextlib.suppress(OSError, struct.error), open(self._calls, "rb", buffering=0) as file:
            return _PULSE.unpack_from(file.read(layout.HEADER_SIZE), layout.PULSE_OFFSET)[2]
        return 0

    def _add_pulse(self, trace: Trace, header: bytes) -> None:
        trace.pulse, site, trace.flags, *moment = _PULSE.unpack_from(header, layout.PULSE_OFFSET)
        if trace.pulse and moment[1] < len(layout.STAGES):
            trace.moment = Moment(*moment)
        # Records show life too, and a rank may die before its first pulse.
        trace.pulse = max(trace.pulse, trace.process["started"], *map(int, trace.calls["start"][-1:]))
        hook = trace.sites[site].hook if site < len(trace.sites) else ""
        trace.whereabouts = Site(hook=hook)
        with contextlib.suppress(OSError, *DAMAGE):
            where = json.loads(self.path.with_suffix(layout.WHERE_SUFFIX).read_bytes())
            count, stack = trace.last_rest = where["count"], parse_stack(where["stack"])
            if count == trace.recorded:
                trace.whereabouts = Site(stack, hook)

    def _add_ending(self, trace: Trace, stop: int | None) -> None:
        """What happened after the launcher began to stop the job is the launcher's doing, so it is left out."""
        table = self._table
        choose_failure(trace, [failure for failure in table.failures if not stop or failure.time <= stop])
        for group, site, time in table.destructions:
            if not stop or time <= stop:
                trace.destroyed = dict.fromkeys([group] if group else table.groups, time) | trace.destroyed
                trace.left_at = site
        if not stop:
            return
        if trace.pulse > stop:
            trace.flags &= ~layout.EXITING
        later = np.flatnonzero(trace.calls["start"] > stop)
        calls = trace.calls = trace.calls[: later[0]] if len(later) else trace.calls
        undone = (calls["end"] > stop) & (calls["state"] == layout.FAILED)
        calls["state"][undone], calls["end"][undone] = layout.WAITING, 0
        trace.values = trace.values[trace.values["time"] <= stop]


def choose_failure(trace: Trace, failures: list[Failure]) -> None:
    """Of a rank's failures, oldest first, keep the one that it ended for."""
    trace.failure = failures[-1] if failures else None
    own = next((failure for failure in reversed(failures) if not failure.from_peer), None)
    if own and own is not trace.failure:
        # A rank on its way out may lose its peers in its clean-up. That is not why it left.
        afterwards = trace.calls["start"] > own.time
        if not (trace.calls["state"][afterwards] == layout.DONE).any():
            trace.failure, trace.calls = own, trace.calls[~afterwards]


def _read_ring(path: Path, dtype: np.dtype, tail: int | None) -> _Ring:
    with open(path, "rb", buffering=0) as file:
        header = file.read(layout.HEADER_SIZE)
        if len(header) < layout.HEADER_SIZE:
            raise UnreadableTraceError(f"{path.name} is cut off inside its header")
        magic, number, size, capacity = layout.PREAMBLE.unpack_from(header)
        if magic == layout.MAGIC:
            check_format(number, path)
        if magic != layout.MAGIC or size != dtype.itemsize or not capacity:
            raise UnreadableTraceError(f"{path.name} is not a ranktrace file")
        (count,) = layout.COUNT.unpack_from(header, layout.COUNT_OFFSET)
        # A full ring's oldest slot is the next to be written, and may be half overwritten.
        first = max(count - capacity + 1, 0 if tail is None else count - tail, 0)
        start = first % capacity
        wanted = min(count - first, capacity - start)
        records = _read_records(file, dtype, start, wanted)
        if len(records) == wanted < count - first:
            records = np.concatenate([records, _read_records(file, dtype, 0, count - first - wanted)])
        cut = len(records) < count - first
        (now,) = layout.COUNT.unpack(os.pread(file.fileno(), layout.COUNT.size, layout.COUNT_OFFSET))
    overwritten = max(now - capacity + 1 - first, 0)
    return _Ring(records[overwritten:], first + overwritten, header, cut)


def _read_records(file: BinaryIO, dtype: np.dtype, slot: int, count: int) -> np.ndarray:
    offset = layout.HEADER_SIZE + slot * dtype.itemsize
    count = min(count, (os.fstat(file.fileno()).st_size - offset) // dtype.itemsize)
    if count <= 0:
        return np.zeros(0, dtype)
    file.seek(offset)
    return np.fromfile(file, dtype, count)


def _valid_part(records: np.ndarray, **limits: int) -> np.ndarray:
    damaged = records["stage"] >= len(layout.STAGES)
    for name, limit in limits.items():
        damaged |= records[name] >= limit
    for name in {"start", "end", "time"}.intersection(records.dtype.names or ()):
        damaged |= records[name].view(np.uint64) >= 1 << 62
    return records[: damaged.argmax()] if damaged.any() else records
