"""Audits a long run each time its rings have turned a third of the way, before they forget the evidence."""

from __future__ import annotations

import dataclasses
from concurrent.futures import Future, ThreadPoolExecutor

from ..diagnose.kept import lasting_findings, new_findings, saved_finding
from ..frameworks.purposes import classify_stack
from ..model.trace import Trace
from ..sources.run_folder import MOST_VALUES, FolderReader
from ..verdict.verdict import Finding
from .record import LaunchRecord

_MOST_KEPT = 20


class LiveAudit:
    """An audit can take many seconds, so it has a thread and a reader of its own."""

    def __init__(self, record: LaunchRecord, capacity: int) -> None:
        self._record, self._capacity = record, capacity
        self._reader = FolderReader([record.folder], classify_stack)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="ranktrace-audit")
        self._running: Future[list[Finding]] | None = None
        self._audited: dict[str, int] = {}

    def start_if_due(self, traces: list[Trace]) -> None:
        """`traces` are this node's. The node that has rank 0 audits for all."""
        if self._running or not any(trace.rank == 0 for trace in traces):
            return
        counts = {trace.name: max(trace.recorded, trace.dropped_values) for trace in traces}
        ranks = max(len(traces), *(trace.world for trace in traces))
        third = min(self._capacity, MOST_VALUES // ranks) // 3
        if any(count - self._audited.get(name, 0) >= third for name, count in counts.items()):
            self._audited = counts
            self._running = self._thread.submit(lambda: lasting_findings(self._reader.read()))

    def keep_findings(self) -> None:
        """Of an audit that has finished, if one has."""
        if not (self._running and self._running.done()):
            return
        finished, self._running = self._running, None
        kept = self._record.launch.kept_findings
        for finding in new_findings(finished.result(), list(map(saved_finding, kept)))[: _MOST_KEPT - len(kept)]:
            kept.append(dataclasses.asdict(finding))
            self._record.say(str(finding))
            self._record.save()

    def finish(self) -> None:
        self._thread.shutdown()
        self.keep_findings()
