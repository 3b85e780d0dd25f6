"""Writes one rank's trace so that it survives SIGKILL: rings in mapped files, and a table of JSON lines."""

from __future__ import annotations

import contextlib
import json
import mmap
import os
from collections import Counter
from typing import Any

from . import layout

_FIRST_SIZE = 1 << 16
_HEAD = layout.packer(layout.CALL[:3])


class Ring:
    """Fixed-width records in a mapped file that grows to `capacity` and then overwrites its oldest."""

    def __init__(self, path: str, fields: layout.Fields, capacity: int) -> None:
        self._record = layout.packer(fields)
        self._capacity = capacity
        self._file = open(path, "x+b", buffering=0)  # noqa: SIM115 - open for the ring's life
        self._size = 0
        self.count = 0
        self._grow()
        layout.PREAMBLE.pack_into(self.memory, 0, layout.MAGIC, layout.FORMAT, self._record.size, capacity)

    def _grow(self) -> None:
        size = min(max(_FIRST_SIZE, 2 * self._size), layout.HEADER_SIZE + self._capacity * self._record.size)
        # Real blocks first: writing to a hole of a mapped file on a full disk kills the process with SIGBUS.
        while self._size < size:
            self._size += os.pwrite(self._file.fileno(), bytes(size - self._size), self._size)
        self.memory = mmap.mmap(self._file.fileno(), size)

    def append(self, *fields: Any) -> int:
        index = self.count
        record = self._record
        offset = layout.HEADER_SIZE + index % self._capacity * record.size
        if offset + record.size > self._size:
            self._grow()
        memory = self.memory
        record.pack_into(memory, offset, *fields)
        self.count = index + 1
        # A slice is one copy, whereas pack_into zeroes its target first and a live reader could see that.
        memory[layout.COUNT_OFFSET : layout.FAULT_OFFSET] = layout.COUNT.pack(index + 1)
        return index

    def set_state(self, index: int, state: int, end: int, timed: bool) -> None:
        """Replace the first fields of a collective's record, unless the ring has overwritten it."""
        if self.count - index <= self._capacity:
            offset = layout.HEADER_SIZE + index % self._capacity * self._record.size
            self.memory[offset : offset + _HEAD.size] = _HEAD.pack(end, state, timed)


class TraceWriter:
    """The three files of one rank. Callers serialize access."""

    _PULSE = layout.packer(layout.PULSE)

    def __init__(self, stem: str, process: dict[str, Any], capacity: int = layout.RING_CAPACITY) -> None:
        self.calls = Ring(stem + layout.CALLS_SUFFIX, layout.CALL, capacity)
        self.values = Ring(stem + layout.VALUES_SUFFIX, layout.VALUE, capacity)
        self._table = open(stem + layout.TABLE_SUFFIX, "xb", buffering=0)  # noqa: SIM115 - open for the rank's life
        self.entries: Counter[str] = Counter()
        self.add("process", format=layout.FORMAT, **process)

    def add(self, kind: str, /, **fields: Any) -> int:
        """Append an entry to the table. Its id is its position among the entries of its kind."""
        line = json.dumps({"is": kind, **fields}, separators=(",", ":")).encode() + b"\n"
        if self._table.write(line) != len(line):
            raise OSError("the disk took only part of a table entry")
        self.entries[kind] += 1
        return self.entries[kind] - 1

    def is_full(self, kind: str) -> bool:
        return self.entries[kind] >= layout.TABLE_LIMIT

    def pulse(self, time: int, site: int, flags: int, moment: tuple[int, ...]) -> None:
        packed = self._PULSE.pack(time, site, flags, *moment)
        self.calls.memory[layout.PULSE_OFFSET : layout.PULSE_OFFSET + len(packed)] = packed

    def mark_incomplete(self) -> None:
        """Needs no new disk space, so it works when nothing else does."""
        self.calls.memory[layout.FAULT_OFFSET] = 1


def append_end(folder: str, launch: str, kind: str, /, **fields: Any) -> None:
    """Record how a process ended. Any process of a launch may call this: each line is one appending write."""
    path = os.path.join(folder, layout.TRACE_FOLDER, launch + layout.ENDS_SUFFIX)
    with contextlib.suppress(OSError), open(path, "ab", buffering=0) as file:
        if file.tell() < layout.ENDS_LIMIT:
            file.write(json.dumps({"is": kind, **fields}).encode() + b"\n")


def replace_json(path: str, data: Any) -> None:
    """Write a file so that no reader sees half of it."""
    draft = f"{path}.{os.getpid()}.tmp"
    try:
        with open(draft, "w", encoding="utf-8") as file:
            json.dump(data, file, indent=2)
            file.write("\n")
        os.replace(draft, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(draft)
