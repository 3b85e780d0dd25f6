"""Follows the processes of one launch's ranks on this host: their ends, and their stacks."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Iterable
from pathlib import Path

import psutil

from ..format.ends import record_exit
from ..model.trace import Trace
from .processes import is_alive
from .stack_dumps import record_live_stacks


class RankProcesses:
    def __init__(self, folder: Path, launch: str, guardian_pid: int) -> None:
        self._folder, self._launch, self._guardian_pid = folder, launch, guardian_pid
        self._host = socket.gethostname()
        self._known: set[str] = set()
        self.alive: dict[str, psutil.Process] = {}  # by trace

    def follow(self, traces: Iterable[Trace]) -> None:
        for trace in traces:
            process = trace.process
            if trace.name not in self._known and (process.launch, process.host) == (self._launch, self._host):
                self._known.add(trace.name)
                with contextlib.suppress(psutil.Error):
                    rank = psutil.Process(process.pid)
                    # In a container a rank has another pid than the one it knows, and that one is a stranger's.
                    if any(parent.pid == self._guardian_pid for parent in rank.parents()):
                        self.alive[trace.name] = rank

    def record_exits(self) -> None:
        for name in [name for name, rank in self.alive.items() if not is_alive(rank)]:
            pid = self.alive.pop(name).pid
            record_exit(str(self._folder), self._launch, pid, _zombie_status(pid))

    def record_stacks(self, traces: Iterable[Trace]) -> None:
        """This sends SIGURG to ranks and their workers."""
        for trace in filter(may_hold_others_up, traces):
            if rank := self.alive.get(trace.name):
                record_live_stacks(self._folder, trace, rank)


def may_hold_others_up(trace: Trace) -> bool:
    """Whether it is alive, and not known to be in a collective."""
    return not trace.exit.time and bool(not trace.is_in_collective or trace.has_ended or trace.incomplete)


def _zombie_status(pid: int) -> int | None:
    """Linux shows the status of a process that its parent has not collected yet."""
    with contextlib.suppress(OSError, ValueError, IndexError):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        if fields[0] == "Z":
            return os.waitstatus_to_exitcode(int(fields[49]))
    return None
