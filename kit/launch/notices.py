"""How a watcher reaches the job's other launchers: it leaves each a file, which that one looks for by name."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import socket
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ..format import files
from ..format.launch import Proof
from ..sources.decoding import read_record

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

    def _paths(self, launches: Iterable[str], suffix: str) -> list[Path]:
        return [self._folder / (launch + suffix) for launch in launches if launch.isalnum() and launch != self._own]

    def send_stop(self, launches: Iterable[str], notice: StopNotice) -> None:
        for path in self._paths(launches, _STOP_SUFFIX):
            with contextlib.suppress(OSError):
                if not path.exists():
                    files.replace_json(str(path), dataclasses.asdict(notice))

    def take_stop(self) -> StopNotice | None:
        path = self._folder / (self._own + _STOP_SUFFIX)
        if not os.path.exists(path):
            return None
        try:
            return read_record(path, StopNotice)
        finally:
            path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def asking_for_stacks(self, launches: Iterable[str]) -> Iterator[None]:
        """On leaving, waits a moment for those launchers to have recorded their ranks' stacks."""
        paths = self._paths(launches, _STACKS_SUFFIX)
        for path in paths:
            with contextlib.suppress(OSError):
                path.touch()
        deadline = time.monotonic() + _ANSWER_S
        yield
        while any(map(os.path.exists, paths)) and time.monotonic() < deadline:
            time.sleep(0.05)

    def are_stacks_wanted(self) -> bool:
        return os.path.exists(self._folder / (self._own + _STACKS_SUFFIX))

    def say_stacks_are_recorded(self) -> None:
        (self._folder / (self._own + _STACKS_SUFFIX)).unlink(missing_ok=True)
