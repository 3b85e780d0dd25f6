"""Writes one rank's trace so that it survives SIGKILL: rings in mapped files, and a table of JSON lines."""

from __future__ import annotations

import io
import mmap
import os
from collections import Counter
from functools import cached_property
from typing import Any, BinaryIO

from . import files, records, training
from .entries import Process, encode_entry

_FIRST_SIZE = 1 << 12
_PROGRESS = records.packer(records.CALL_PROGRESS)
_HEARTBEAT = records.packer(records.HEARTBEAT)


class Ring:
    """Fixed-width records in a mapped file that grows to `capacity` and then overwrites its oldest."""

    def __init__(self, path: str, fields: records.Fields, capacity: int) -> None:
        self._record = records.packer(fields)
        self._capacity = capacity
        self._file = open(path, "x+b", buffering=0)  # noqa: SIM115 - open for the ring's life
        self._size = 0
        self.count = 0
        self._grow()
        records.PREAMBLE.pack_into(self.memory, 0, records.MAGIC, files.FORMAT, self._record.size, capacity)

    def _grow(self) -> None:
        size = min(max(_FIRST_SIZE, 2 * self._size), records.HEADER_SIZE + self._capacity * self._record.size)
        # Real blocks first: writing to a hole of a mapped file on a full disk kills the process with SIGBUS.
        while self._size < size:
            self._size += os.pwrite(self._file.fileno(), bytes(size - self._size), self._size)
        self.memory = mmap.mmap(self._file.fileno(), size)

    def append(self, *fields: Any) -> int:
        index = self.count
        record = self._record
        offset = records.HEADER_SIZE + index % self._capacity * record.size
        if offset + record.size > self._size:
            self._grow()
        memory = self.memory
        record.pack_into(memory, offset, *fields)
        self.count = index + 1
        # A slice is one copy, whereas pack_into zeroes its target first and a live reader could see that.
        memory[records.COUNT_OFFSET : records.FAULT_OFFSET] = records.COUNT.pack(index + 1)
        return index

    def set_progress(self, index: int, *fields: int) -> None:
        """Replace the CALL_PROGRESS fields of a collective's record, unless the ring has overwritten it."""
        if self.count - index <= self._capacity:
            offset = records.HEADER_SIZE + index % self._capacity * self._record.size
            self.memory[offset : offset + _PROGRESS.size] = _PROGRESS.pack(*fields)

    def close(self) -> None:
        """Another thread may be about to write, so from now on this is a ring of one record, in memory."""
        self._capacity, self._size = 1, records.HEADER_SIZE + self._record.size
        self.memory = mmap.mmap(-1, self._size)
        self._file.close()


class TraceWriter:
    """The files of one rank. Callers serialize access."""

    def __init__(self, stem: str, process: Process, capacity: int = files.RING_CAPACITY) -> None:
        self._stem, self._capacity, self._checks = stem, capacity, 0
        self.calls = Ring(stem + files.CALLS_SUFFIX, records.CALL, capacity)
        self.values = Ring(stem + files.VALUES_SUFFIX, records.VALUE, capacity)
        self._table: BinaryIO = open(stem + files.TABLE_SUFFIX, "xb", buffering=0)  # noqa: SIM115 - open for the rank's life
        self._entries: Counter[type] = Counter()
        self.add(process)

    @cached_property
    def steps(self) -> Ring:
        return Ring(self._stem + files.STEPS_SUFFIX, training.STEP, self._capacity)

    @cached_property
    def weights(self) -> Ring:
        return Ring(self._stem + files.WEIGHTS_SUFFIX, training.WEIGHT, self._capacity)

    def brief_check(self, point: int, weights: int) -> None:
        brief = training.BRIEF_CHECK
        start = training.BRIEF_CHECKS_OFFSET + self._checks % training.BRIEF_CHECKS * brief.size
        self.weights.memory[start : start + brief.size] = brief.pack(point, weights)
        self._checks += 1

    def add(self, entry: Any) -> int:
        """Append one of `entries.TABLE_ENTRIES`, and return its id."""
        line = encode_entry(entry)
        if self._table.write(line) != len(line):
            raise OSError("the disk took only part of a table entry")
        self._entries[type(entry)] += 1
        return self._entries[type(entry)] - 1

    def is_full(self, kind: type) -> bool:
        return self._entries[kind] >= files.TABLE_LIMIT

    def heartbeat(self, *fields: int) -> None:
        start = records.HEARTBEAT_OFFSET
        self.calls.memory[start : start + _HEARTBEAT.size] = _HEARTBEAT.pack(*fields)

    def close(self) -> None:
        """Gives back the descriptors and mappings at once, whoever still refers to this."""
        self.calls.memory[records.FLAGS_OFFSET] &= ~int(records.RankFlag.BLOCKED)
        for ring in vars(self).values():
            if isinstance(ring, Ring):
                ring.close()
        table, self._table = self._table, io.BytesIO()
        table.close()

    def mark_incomplete(self) -> None:
        """Needs no new disk space, so it works when nothing else does."""
        self.calls.memory[records.FAULT_OFFSET] = 1
