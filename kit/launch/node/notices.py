"""How a watcher reaches the job's other launchers: it writes to a file that each has made for that.

NFS remembers for half a minute that a name was missing, and for a while how long a file is. But it asks the server
whenever a file is opened. So the files are there from the start, and are read, not looked for.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import socket
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from ...format import files
from ...format.launch import Proof
from ...reader.decoding import DAMAGE, JSON_LIMIT, parse_object

_STOP_SUFFIX, _STACKS_SUFFIX = ".stop", ".stacks-wanted"
_ANSWER_S = 2.0


@dataclass(frozen=True)
class StopNotice:
    proof: Proof
    host: str
    time: int

    @classmethod
    def now(cls, proof: Proof) -> StopNotice:
        return cls(proof, socket.gethostname(), time.time_ns())

    @property
    def local_time(self) -> int:
        """When the stop began. Another host's clock is no guide."""
        return self.time if self.host == socket.gethostname() else time.time_ns()


class Notices:
    def __init__(self, folder: Path, launch: str) -> None:
        self._folder, self._own = folder / files.TRACE_FOLDER, launch
        self._stop, self._stacks = (self._folder / (launch + suffix) for suffix in (_STOP_SUFFIX, _STACKS_SUFFIX))
        for path in (self._stop, self._stacks):
            with contextlib.suppress(OSError):
                path.touch()

    def close(self) -> None:
        for path in (self._stop, self._stacks):
            with contextlib.suppress(OSError):
                path.unlink()

    def _paths(self, launches: Iterable[str], suffix: str) -> list[Path]:
        return [self._folder / (launch + suffix) for launch in launches if launch.isalnum() and launch != self._own]

    def send_stop(self, launches: Iterable[str], notice: StopNotice) -> None:
        for path in self._paths(launches, _STOP_SUFFIX):
            if not _read(path):
                _append(path, json.dumps(dataclasses.asdict(notice)).encode() + b"\n")

    def take_stop(self) -> StopNotice | None:
        for line in _read(self._stop).splitlines():
            with contextlib.suppress(*DAMAGE):  # It may not have arrived whole yet.
                notice = msgspec.convert(parse_object(line), StopNotice)
                _empty(self._stop)
                return notice
        return None

    @contextlib.contextmanager
    def asking_for_stacks(self, launches: Iterable[str]) -> Iterator[None]:
        """On leaving, waits a moment for those launchers to have recorded their ranks' stacks."""
        paths = self._paths(launches, _STACKS_SUFFIX)
        for path in paths:
            _append(path, b"\n")
        deadline = time.monotonic() + _ANSWER_S
        yield
        while any(map(_read, paths)) and time.monotonic() < deadline:
            time.sleep(0.05)

    def are_stacks_wanted(self) -> bool:
        return bool(_read(self._stacks))

    def say_stacks_are_recorded(self) -> None:
        _empty(self._stacks)


def _read(path: Path) -> bytes:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(JSON_LIMIT) if file.peek(1) else b""
    return b""


def _append(path: Path, data: bytes) -> None:
    """A launcher that has ended has no file, and gets none."""
    with contextlib.suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb") as file:
        file.write(data)


def _empty(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.truncate(path, 0)
