"""Looks for silent faults while a run goes on: when its replicas differ, and before its rings forget the evidence."""

from __future__ import annotations

import dataclasses
import math
from concurrent.futures import Future, ThreadPoolExecutor

from ...diagnose.kept import (
    findings_about_weights,
    is_all_said_about_weights,
    lasting_findings,
    new_findings,
    saved_finding,
)
from ...frameworks.lookup import classify_stack
from ...model.trace import Trace
from ...reader.run_folder import MOST_VALUES, FolderReader
from ...verdict.verdict import Finding
from ..record import LaunchRecord
from .drift_alarm import DriftAlarm

_MOST_KEPT = 20
_CALLS_FOR_DRIFT = 8192
_WHILE_RUNNING_S = 0.02


class LiveAudit:
    """An audit can take many seconds, so it has a thread and a reader of its own."""

    def __init__(self, record: LaunchRecord, capacity: int) -> None:
        self._record, self._capacity = record, capacity
        self._reader = FolderReader([record.folder], classify_stack)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="ranktrace-audit")
        self._running: Future[list[Finding]] | None = None
        self._is_lasting = False  # what the running audit finds
        self._audited: dict[str, int] = {}
        self._said: list[Finding] = []
        self._alarm = DriftAlarm(record.folder)

    def start_if_due(self, traces: list[Trace]) -> None:
        """`traces` are this node's. The node that has rank 0 audits for all, each time a ring has turned by a third."""
        leaders = [trace for trace in traces if trace.rank == 0]
        running = [trace for trace in leaders if not trace.has_ended and trace.world > 1]
        self._alarm.follow([trace.path for trace in running], sum(trace.world for trace in running))
        if self._running or not leaders:
            return
        counts = {
            trace.name: max(trace.recorded, trace.dropped_values, trace.fingerprints.dropped_weights)
            for trace in traces
        }
        ranks = max(len(traces), *(trace.world for trace in traces))
        third = min(self._capacity, MOST_VALUES // ranks) // 3
        if any(count - self._audited.get(name, 0) >= third for name, count in counts.items()):
            self._audited, self._is_lasting = counts, True
            self._running = self._thread.submit(lambda: lasting_findings(self._reader.read(), self._said))

    @property
    def pause(self) -> float:
        """How long the watch loop may sleep."""
        if self._running:
            return _WHILE_RUNNING_S
        return math.inf if is_all_said_about_weights(self._said) else self._alarm.pause

    def look_for_drift(self) -> None:
        if not (self._running or is_all_said_about_weights(self._said)) and self._alarm.is_raised():
            self._is_lasting = False
            self._running = self._thread.submit(lambda: findings_about_weights(self._reader.read(_CALLS_FOR_DRIFT)))

    def keep_findings(self) -> None:
        """If an audit has finished, report its new findings, and save those that will last."""
        if not (self._running and self._running.done()):
            return
        finished, self._running = self._running, None
        kept = self._record.launch.kept_findings
        fresh = new_findings(finished.result(), list(map(saved_finding, kept)))[: _MOST_KEPT - len(kept)]
        for finding in new_findings(fresh, self._said):
            self._said.append(finding)
            self._record.say(f"{finding}\n  note: the run goes on")
        if fresh and self._is_lasting:
            kept += map(dataclasses.asdict, fresh)
            self._record.save()

    def finish(self) -> None:
        self._thread.shutdown()
        if self._is_lasting:
            self.keep_findings()
