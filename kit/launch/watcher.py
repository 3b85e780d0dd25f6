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

from ..diagnose.deaths import deaths
from ..diagnose.judge import lasting_findings, new_findings
from ..diagnose.pairing import pair_up
from ..diagnose.stall import REPORT_AFTER_S, find_stall, stall_finding
from ..diagnose.summary import describe_world
from ..diagnose.verdict import Finding
from ..diagnose.waits import Waits, analyse_waits, has_ended
from ..diagnose.wording import doing
from ..probe.failures import record_exit
from ..trace import layout
from ..trace.folder import MOST_VALUES, FolderReader
from ..trace.model import Attempt, Launch, Recording, Trace
from . import stack_dumps
from .folder import write_launch
from .processes import is_alive
from .progress import RankProgress

_TAIL = 256
_LOOK_EVERY_S = 1.0
_QUIET_S = 0.1
# Traces are read one after another, not at one instant, so a proof must be seen twice with nothing moving between.
_CONFIRM_S = 0.15
# Ranks still on their way decide who the odd one out is.
_STRAGGLERS_S = 2.0
# A rank that has raised gets time to clean up and print its traceback.
_LAST_WORDS_S = 10.0
# The trace does not show which ranks have answered a read of the fixed backend.
_READ_S = 5.0


@dataclasses.dataclass
class _Sighting:
    evidence: object
    time: float
    pulses: dict[int, int]


class Watcher:
    def __init__(self, folder: Path, launch: Launch, patience: float | None, capacity: int) -> None:
        self._folder, self._launch, self._patience, self._capacity = folder, launch, patience, capacity
        self.reader = FolderReader([folder], launch)
        self.messages: list[str] = []
        self.progress: list[RankProgress] = []
        self.processes: dict[str, psutil.Process] = {}  # this launch's live ranks on this host, by trace
        self.is_waiting = False
        self.guardian_pid = 0
        self._host = socket.gethostname()
        self._known: set[str] = set()
        self._still_since: dict[str, tuple[int, float]] = {}
        self._sightings: dict[str, _Sighting] = {}
        self._stall_reported: dict[str, object] = {}
        self._announced = ""
        self._next_look = self._next_analysis = 0.0
        self._audited: dict[str, int] = {}

    def look(self) -> str:
        """The outcome for which to stop the job, or nothing."""
        now = time.monotonic()
        # Ranks use every core, so between full looks only the traces' names and flags are read.
        if now < self._next_look and not self.is_waiting and not self.reader.has_news():
            return ""
        glimpse = self.reader.read(tail=_TAIL, values=False)
        traces = [trace for attempt in glimpse.attempts for trace in attempt.traces.values()]
        for trace in traces:
            self._follow(trace, now)
        self.progress = [_progress(trace) for trace in glimpse.attempt.traces.values()]
        self._announce(glimpse.attempt)
        self._next_look = now + max(_LOOK_EVERY_S, 10 * (time.monotonic() - now))
        self._keep_findings(traces)
        self.is_waiting = any(_is_waiting(trace) and self._still_for(trace, now) >= _QUIET_S for trace in traces)
        if not self.is_waiting:
            self._sightings.clear()
            self._note_resolved(set())
            return ""
        if any(launch.stopped == "deadlock" for launch in glimpse.launches):
            return "deadlock"  # Another node has proven it, and its ranks are gone.
        if now < self._next_analysis:
            return ""
        recording = self.reader.read(values=False)
        live = [each for each in recording.attempts if not all(map(has_ended, each.traces.values()))]
        self._note_resolved({_name(attempt) for attempt in live})
        outcomes = [self._examine(attempt, now) for attempt in live]
        # Long traces take a while to read, and a slow checkpoint should not cost a core.
        self._next_analysis = now + 5 * (time.monotonic() - now) * (not self._sightings)
        return next(filter(None, outcomes), "")

    def _follow(self, trace: Trace, now: float) -> None:
        stem, process = trace.process["stem"], trace.process
        if self._still_since.get(stem, (-1,))[0] != trace.recorded:
            self._still_since[stem] = trace.recorded, now
        if stem not in self._known and (process["launch"], process["host"]) == (self._launch.id, self._host):
            self._known.add(stem)
            with contextlib.suppress(psutil.Error):
                rank = psutil.Process(process["pid"])
                # In a container a rank has another pid than the one it knows, and that one is a stranger's.
                if any(parent.pid == self.guardian_pid for parent in rank.parents()):
                    self.processes[stem] = rank
        if stem in self.processes and not is_alive(self.processes[stem]):
            pid = self.processes.pop(stem).pid
            record_exit(str(self._folder), self._launch.id, pid, _zombie_status(pid))

    def _still_for(self, trace: Trace, now: float) -> float:
        count, since = self._still_since.get(trace.process["stem"], (-1, now))
        return now - since if count == trace.recorded else 0.0

    def _announce(self, attempt: Attempt) -> None:
        if any(len(trace.signatures) > 1 for trace in attempt.traces.values()):
            world = describe_world(attempt)
            self.messages += [world] * (world != self._announced)
            self._announced = world

    def _examine(self, attempt: Attempt, now: float) -> str:
        waits = analyse_waits(attempt, pair_up(attempt))
        live_and_stuck = [rank for rank in waits.stuck if not has_ended(attempt.traces[rank])]
        if live_and_stuck and not attempt.missing:
            return self._confirm(attempt, waits, live_and_stuck, now)
        self._sightings.pop(_name(attempt), None)
        return self._examine_stall(attempt, waits, now)

    def _confirm(self, attempt: Attempt, waits: Waits, stuck: list[int], now: float) -> str:
        traces, dead = attempt.traces, deaths(attempt)
        if dead and any(trace.process.get("may_restart") for trace in traces.values()):
            return ""  # torchrun is about to start them again.
        evidence = sorted((rank, traces[rank].recorded) for rank in stuck)
        first = self._sightings.get(_name(attempt))
        if not first or first.evidence != evidence:
            self._sightings[_name(attempt)] = _Sighting(evidence, now, {rank: traces[rank].pulse for rank in stuck})
            return ""
        needed = _CONFIRM_S
        if dead or len(waits.stuck | waits.gone) < len(traces):
            needed = _STRAGGLERS_S
        if any(death.own and not death.trace.exit_time for death in dead):
            needed = _LAST_WORDS_S
        if any(wait.collective.op == "read" for rank in stuck for wait in waits.blocked[rank]):
            needed = _READ_S
        # A fresh pulse shows that the rank has looked at its other threads, and that its trace is not a stale copy.
        fresh = all(traces[rank].pulse != first.pulses[rank] and traces[rank].flags & layout.BLOCKED for rank in stuck)
        if now - first.time < needed:
            return ""
        if not fresh:
            return self._examine_stall(attempt, waits, now)
        return "crashed" if dead else "deadlock"

    def _examine_stall(self, attempt: Attempt, waits: Waits, now: float) -> str:
        name, stall = _name(attempt), find_stall(attempt, waits)
        if not stall:  # Start-up and prepare_data never count, not even afterwards.
            for rank in waits.blocked:
                trace = attempt.traces[rank]
                self._still_since[trace.process["stem"]] = trace.recorded, now - _QUIET_S
            return ""
        waited = max(self._still_for(attempt.traces[rank], now) for rank in stall.waiting)
        if stall.awaited:
            waited = min(waited, max(self._still_for(attempt.traces[rank], now) for rank in stall.awaited))
        evidence = min((rank, attempt.traces[rank].recorded) for rank in stall.waiting)
        out_of_patience = self._patience is not None and waited >= self._patience
        if out_of_patience:
            return "stalled"
        if waited >= REPORT_AFTER_S and self._stall_reported.get(name) != evidence:
            self._stall_reported[name] = evidence
            self.record_stacks()
            for again in self.reader.read(values=False).attempts:
                waits = analyse_waits(again, pair_up(again))
                if _name(again) == name and (stall := find_stall(again, waits)):
                    finding = stall_finding(again, waits, stall, "warning")
                    self.messages.append(f"{finding}\n  note: it has lasted {waited:.0f} s, and the run goes on")
        return ""

    def _note_resolved(self, still_waiting: set[str]) -> None:
        for name in self._stall_reported.keys() - still_waiting:
            del self._stall_reported[name]
            self.messages.append("the stall is over")

    def record_stacks(self) -> None:
        for attempt in self.reader.read(tail=_TAIL, values=False).attempts:
            for trace in attempt.traces.values():
                if not _is_waiting(trace) and (process := self.processes.get(trace.process["stem"])):
                    stack_dumps.record_live_stacks(self._folder, trace, process)

    def record_endings(self) -> None:
        for attempt in self.reader.read(tail=0, values=False).attempts:
            for trace in attempt.traces.values():
                if trace.process["launch"] == self._launch.id:
                    stack_dumps.record_fatal_stack(self._folder, trace)

    def _keep_findings(self, traces: list[Trace]) -> None:
        """Audit a long run each time its rings have turned a third of the way, before they forget the evidence."""
        if not any(trace.rank == 0 and trace.process["launch"] == self._launch.id for trace in traces):
            return  # One node does it for all.
        counts = {trace.process["stem"]: max(trace.recorded, trace.dropped_values) for trace in traces}
        third = min(self._capacity, MOST_VALUES // len(traces)) // 3
        if all(count - self._audited.get(stem, 0) < third for stem, count in counts.items()):
            return
        self._audited = counts
        recording: Recording = self.reader.read()
        kept = [Finding.from_dict(each) for each in self._launch.kept_findings]
        for finding in new_findings(lasting_findings(recording), kept)[: max(20 - len(kept), 0)]:
            self._launch.kept_findings.append(dataclasses.asdict(finding))
            self.messages.append(str(finding))
            write_launch(self._folder, self._launch)


def _name(attempt: Attempt) -> str:
    return next(iter(attempt.traces.values())).process["stem"]


def _is_waiting(trace: Trace) -> bool:
    blocked = trace.flags & layout.BLOCKED or (trace.calls["state"] == layout.WAITING).any()
    return bool(blocked) and not has_ended(trace) and not trace.incomplete


def _progress(trace: Trace) -> RankProgress:
    waiting = np.flatnonzero(trace.calls["state"] == layout.WAITING)
    ended, waiting_in = has_ended(trace), ""
    if len(waiting) and not ended and trace.flags & layout.BLOCKED:
        collective = trace.collective(waiting[0])
        waiting_in = collective.op + f" ({doing(collective)})" * (collective.purpose.kind not in ("script", "meeting"))
    return RankProgress(
        rank=trace.rank,
        epoch=trace.moment.epoch if trace.moment.epoch >= 0 else None,
        step=trace.moment.current_step or None,
        hook=trace.whereabouts.hook if trace.whereabouts else "",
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
