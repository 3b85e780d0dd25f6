"""Reads a run folder: the launches' records, every trace, and how each process ended."""

from __future__ import annotations

from collections.abc import Set
from pathlib import Path

import msgspec

from ..errors import RanktraceError
from ..format import files
from ..format.entries import AbandonedEntry, End
from ..format.launch import Launch, Outcome
from ..model.purposes import ClassifyStack
from ..model.recording import Recording
from ..model.trace import Trace
from . import format_1
from .attempts import split_attempts
from .clocks import align_clocks
from .decoding import DAMAGE, parse_object, read_small
from .ends import apply_ends, read_ends
from .rank_output import find_device_error, worded
from .rings import UnreadableTraceError
from .sampled_stacks import sampled_attempt
from .structure import Structure
from .table import EntryPool
from .trace_files import TraceReader

TABLES = f"{files.TRACE_FOLDER}/*{files.TABLE_SUFFIX}"
_ENDS = f"{files.TRACE_FOLDER}/*{files.ENDS_SUFFIX}"
# Over all ranks, so that memory stays under 2 GB however many there are. Past these, each rank's newest are read.
MOST_CALLS, MOST_VALUES, MOST_WEIGHTS = 16_000_000, 2_000_000, 2_000_000


def read_launch(path: Path) -> Launch:
    try:
        launch = msgspec.convert(format_1.upgrade_launch(parse_object(read_small(path))), Launch)
        if launch.id:
            return launch
    except DAMAGE:
        pass
    raise RanktraceError(f"{path} is cut off or damaged")


class FolderReader:
    """Remembers the tables it has parsed, so that the watcher can read a live run many times a second."""

    def __init__(self, folders: list[Path], classify: ClassifyStack, own_launch: Launch | None = None) -> None:
        self._folders, self._classify = folders, classify
        self._own_launch = own_launch  # A launcher trusts its memory: its record may not have fitted on the disk.
        self._readers: dict[Path, TraceReader] = {}
        self._pool = EntryPool(classify, Structure(folders, own_launch.id if own_launch else ""))
        self._ends: dict[Path, tuple[int, list[End]]] = {}

    def _find(self, pattern: str, only: Set[str] | None) -> list[Path]:
        paths = {path.name: path for folder in self._folders for path in folder.glob(pattern)}.values()
        return sorted(path for path in paths if only is None or not only.isdisjoint(path.stem.split("-")[:2]))

    def read(self, tail: int | None = None, values: bool = True, only: Set[str] | None = None) -> Recording:
        """`values` includes steps and weights. With `only`, no file of any other launch is opened."""
        is_alone = self._own_launch and only == {self._own_launch.id}
        saved = [] if is_alone else self._find("launch-*.json", only)
        launches = {launch.id: launch for launch in map(read_launch, saved)}
        if self._own_launch:
            launches[self._own_launch.id] = self._own_launch
        recording = Recording(
            launches=sorted(launches.values(), key=lambda launch: launch.started),
            read_by=self._own_launch.id if self._own_launch else "",
            is_tail=tail is not None,
        )
        if not self._own_launch:
            self._pool.structure.catch_up()
        # Before the traces, so that a rank that has ended is never seen without its last records.
        ends = {path.stem: self._read_ends(path) for path in self._find(_ENDS, only)}
        for launch in recording.launches:
            for end in ends.get(launch.id, ()):
                if isinstance(end, AbandonedEntry) and not launch.stopped:
                    launch.stopped, launch.stopped_at = Outcome.INTERRUPTED, end.time
        stops = {launch.id: launch.stopped_at for launch in recording.launches if launch.stopped}
        traces = self._read_traces(self._find(TABLES, only), recording, tail, values, stops)
        recording.stray_failures = [worded(each, self._folders) for each in apply_ends(traces, ends, stops)]
        succeeded = {launch.id for launch in recording.launches if launch.status == 0 and not launch.stopped}
        for trace in traces:
            trace.exit.job_succeeded = trace.process.launch in succeeded
            if trace.exit.failure:
                trace.exit.failure = worded(trace.exit.failure, [trace.path.parents[1]], trace.rank)
            if trace.exit.was_aborted:
                trace.exit.device_error = find_device_error(trace.path.parents[1], trace.rank)
        recording.attempts = split_attempts(traces, {launch.id: launch.restart for launch in recording.launches})
        if tail is None:
            for attempt in recording.attempts:
                align_clocks(attempt)
        if not traces and any(launch.attachment for launch in recording.launches):
            recording.attempts = [sampled_attempt(recording.launches, self._classify)]
        return recording

    def _read_traces(
        self, paths: list[Path], recording: Recording, tail: int | None, values: bool, stops: dict[str, int]
    ) -> list[Trace]:
        limits = (MOST_CALLS, MOST_VALUES, MOST_WEIGHTS) if values else (MOST_CALLS, 0, 0)
        most_calls, most_values, most_weights = (limit // max(len(paths), 1) for limit in limits)
        most_calls = most_calls if tail is None else min(tail, most_calls)
        traces = []
        for path in paths:
            if path not in self._readers:
                self._readers[path] = TraceReader(path, self._pool)
            try:
                traces.append(self._readers[path].read(most_calls, most_values, stops, most_weights))
            except UnreadableTraceError as error:
                recording.unreadable.append(str(error))
        return traces

    def has_news(self, only: Set[str] | None = None) -> bool:
        """Whether a trace has appeared since the last read, or a rank's probe says that it is blocked."""
        return any(path not in self._readers or self._readers[path].is_blocked() for path in self._find(TABLES, only))

    def _read_ends(self, path: Path) -> list[End]:
        size = path.stat().st_size
        if path not in self._ends or self._ends[path][0] != size:
            self._ends[path] = size, read_ends(path)
        return self._ends[path][1]
