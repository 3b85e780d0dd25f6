"""Reads the traces while the job runs, and says when to stop it. It uses the same diagnosis as the post-mortem."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import socket
import time
from pathlib import Path

import numpy as np
import psutil

from ..diagnose.kept import lasting_findings, new_findings, saved_finding
from ..diagnose.live import Action, Decision, History, Snapshot, decide
from ..diagnose.summary import describe_world
from ..diagnose.wording import doing
from ..format.ends import record_exit
from ..format.launch import Launch, Outcome, Proof
from ..format.records import RankFlag, State
from ..frameworks.purposes import classify_stack
from ..model.recording import Attempt, Recording
from ..model.trace import Trace
from ..sources.run_folder import MOST_VALUES, FolderReader
from . import stack_dumps
from .folder import write_launch
from .options import Options
from .processes import is_alive
from .progress import RankProgress

_TAIL = 256
_LOOK_EVERY_S = 1.0


class Watcher:
    def __init__(self, folder: Path, launch: Launch, options: Options, capacity: int) -> None:
        self._folder, self._launch, self._options, self._capacity = folder, launch, options, capacity
        self.reader = FolderReader([folder], classify_stack, launch)
        self.messages: list[str] = []
        self.progress: list[RankProgress] = []
        self.processes: dict[str, psutil.Process] = {}  # this launch's live ranks on this host, by trace
        self.is_waiting = False
        self.guardian_pid = 0
        self._host = socket.gethostname()
        self._known: set[str] = set()
        self._history = History()
        self._recording = Recording(is_tail=True)
        self._announced = ""
        self._next_look = self._next_analysis = 0.0
        self._audited: dict[str, int] = {}

    def look(self, now: float, status: int | None) -> Proof | None:
        """Why the job must be stopped, if it must. `now` is in seconds since it began."""
        recording = dataclasses.replace(self._recording, is_tail=True)
        # Ranks use every core, so between full looks only the traces' names and flags are read.
        if now >= self._next_analysis and (now >= self._next_look or self.is_waiting or self.reader.has_news()):
            recording = self._read(now)
        decision = self._decide(recording, now, status)
        outcome = decision.proof.outcome if decision.proof else None
        if decision.action is Action.REPORT_STALL or outcome in (Outcome.STALLED, Outcome.TIMEOUT):
            self.record_stacks()
            decision = self._decide(self.reader.read(values=False), now, status)
        self._history, self.is_waiting = decision.history, decision.is_waiting
        if decision.stall_is_over:
            self.messages.append("the stall is over")
        if decision.stall:
            self.messages.append(str(decision.stall))
        return decision.proof

    def _decide(self, recording: Recording, now: float, status: int | None) -> Decision:
        limits = self._options.patience, self._options.timeout
        snapshot = Snapshot(recording, frozenset({self._launch.id}), status, bool(self.processes), *limits)
        return decide(snapshot, self._history, now)

    def _read(self, now: float) -> Recording:
        began = time.monotonic()
        recording = self.reader.read(tail=_TAIL, values=False)
        for trace in recording.traces:
            self._follow(trace)
        self.progress = [_progress(trace) for trace in recording.attempt.traces.values()]
        self._announce(recording.attempt)
        self._next_look = now + max(_LOOK_EVERY_S, 10 * (time.monotonic() - began))
        self._keep_findings(recording.traces)
        if any(trace.heartbeat.flags & RankFlag.BLOCKED or trace.has_ended for trace in recording.traces):
            recording = self.reader.read(values=False)
            # Long traces take a while to read, and a slow checkpoint should not cost a core.
            self._next_analysis = now if self._history.sightings else now + 5 * (time.monotonic() - began)
        self._recording = recording
        return recording

    def _follow(self, trace: Trace) -> None:
        name, process = trace.name, trace.process
        if name not in self._known and (process.launch, process.host) == (self._launch.id, self._host):
            self._known.add(name)
            with contextlib.suppress(psutil.Error):
                rank = psutil.Process(process.pid)
                # In a container a rank has another pid than the one it knows, and that one is a stranger's.
                if any(parent.pid == self.guardian_pid for parent in rank.parents()):
                    self.processes[name] = rank
        if name in self.processes and not is_alive(self.processes[name]):
            pid = self.processes.pop(name).pid
            record_exit(str(self._folder), self._launch.id, pid, _zombie_status(pid))

    def _announce(self, attempt: Attempt) -> None:
        if any(len(trace.signatures) > 1 for trace in attempt.traces.values()):
            world = describe_world(attempt)
            self.messages += [world] * (world != self._announced)
            self._announced = world

    def record_stacks(self) -> None:
        for attempt in self.reader.read(tail=_TAIL, values=False).attempts:
            for trace in attempt.traces.values():
                if not _is_waiting(trace) and (process := self.processes.get(trace.name)):
                    stack_dumps.record_live_stacks(self._folder, trace, process)

    def record_endings(self) -> None:
        for attempt in self.reader.read(tail=0, values=False).attempts:
            for trace in attempt.traces.values():
                if trace.process.launch == self._launch.id:
                    stack_dumps.record_fatal_stack(self._folder, trace)

    def _keep_findings(self, traces: list[Trace]) -> None:
        """Audit a long run each time its rings have turned a third of the way, before they forget the evidence."""
        if not any(trace.rank == 0 and trace.process.launch == self._launch.id for trace in traces):
            return  # One node does it for all.
        counts = {trace.name: max(trace.recorded, trace.dropped_values) for trace in traces}
        third = min(self._capacity, MOST_VALUES // len(traces)) // 3
        if all(count - self._audited.get(stem, 0) < third for stem, count in counts.items()):
            return
        self._audited = counts
        recording: Recording = self.reader.read()
        kept = [saved_finding(each) for each in self._launch.kept_findings]
        for finding in new_findings(lasting_findings(recording), kept)[: max(20 - len(kept), 0)]:
            self._launch.kept_findings.append(dataclasses.asdict(finding))
            self.messages.append(str(finding))
            write_launch(self._folder, self._launch)


def _is_waiting(trace: Trace) -> bool:
    blocked = trace.heartbeat.flags & RankFlag.BLOCKED or (trace.calls["state"] == State.WAITING).any()
    return bool(blocked) and not trace.has_ended and not trace.incomplete


def _progress(trace: Trace) -> RankProgress:
    waiting = np.flatnonzero(trace.calls["state"] == State.WAITING)
    ended, waiting_in = trace.has_ended, ""
    if len(waiting) and not ended and trace.heartbeat.flags & RankFlag.BLOCKED:
        collective = trace.collective(waiting[0])
        waiting_in = collective.op + f" ({doing(collective)})" * (collective.purpose.kind not in ("script", "meeting"))
    return RankProgress(
        rank=trace.rank,
        epoch=trace.heartbeat.moment.epoch if trace.heartbeat.moment.epoch >= 0 else None,
        step=trace.heartbeat.moment.current_step or None,
        hook=trace.heartbeat.whereabouts.hook if trace.heartbeat.whereabouts else "",
        collectives=trace.recorded,
        state="ended" if ended else "waiting" if waiting_in else "running",
        waiting_in=waiting_in,
    )


def _zombie_status(pid: int) -> int | None:
    """Linux shows the status of a process that its parent has not collected yet."""
    with contextlib.suppress(OSError, ValueError, IndexError):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        if fields[0] == "Z":
            return os.waitstatus_to_exitcode(int(fields[49]))
    return None
