"""Reads a run folder: the launches' records, every trace, and how each process ended."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from pathlib import Path
from typing import Any

from ..errors import RanktraceError
from . import flight_recorder, layout
from .attempts import align_clocks, split_attempts
from .model import Failure, Launch, Recording, Site, Trace
from .reader import TraceReader, UnreadableTraceError, check_format, choose_failure
from .table import DAMAGE, optional, parse_failure, parse_stack, typed

# The folder itself, or nodes' folders copied into it.
_DEPTHS = ("", "*/", "*/*/")
_TABLES = f"{layout.TRACE_FOLDER}/*{layout.TABLE_SUFFIX}"

# Over all ranks, so that memory stays under 2 GB however many there are. Past these, each rank's newest are read.
MOST_CALLS, MOST_VALUES = 16_000_000, 2_000_000


def read_folder(folder: Path) -> Recording:
    try:
        if not folder.is_dir():
            raise RanktraceError(f"{folder} {'is a file, not a run folder' if folder.exists() else 'does not exist'}")
        roots = next(filter(None, (sorted(folder.glob(depth + layout.RUN_FILE)) for depth in _DEPTHS)), [])
        if roots:
            jobs = [_read_run_file(root).get("job") for root in roots]
            if len(roots) > 1 and not all(job and job == jobs[0] for job in jobs) and _share_a_rank(roots):
                raise RanktraceError(f"{folder} holds {len(roots)} separate runs: name one, such as {roots[0].parent}")
            recording = FolderReader([root.parent for root in roots]).read()
            if recording.unreadable and not recording.attempts:
                raise RanktraceError(f"{folder} has no readable trace: {recording.unreadable[0]}")
            if not recording.attempts and any(map(_had_ranks, roots)):
                raise RanktraceError(
                    f"{folder} is truncated: its ranks' traces are missing from {layout.TRACE_FOLDER}/"
                )
            if not recording.launches:
                raise RanktraceError(f"{folder} is truncated: it has no launch-*.json")
            return recording
        if any(folder.glob(_TABLES)):
            raise RanktraceError(f"{folder} is truncated: it has traces but no {layout.RUN_FILE}")
        return flight_recorder.read_dumps(folder)
    except OSError as error:
        raise RanktraceError(f"cannot read {error.filename or folder}: {error.strerror}") from None


def _had_ranks(root: Path) -> bool:
    with contextlib.suppress(OSError, *DAMAGE):
        return json.loads(root.with_name(layout.VERDICT_FILE).read_bytes())["ranks"] > 0
    return False


def _share_a_rank(roots: list[Path]) -> bool:
    """The nodes of one job have different ranks."""
    seen: set[int] = set()
    for root in roots:
        attempts = FolderReader([root.parent]).read(tail=0, values=False).attempts
        ranks = {rank for attempt in attempts for rank in attempt.traces} or {0}
        if seen & ranks:
            return True
        seen |= ranks
    return False


def _read_run_file(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
        number = typed(data["format"], int)
    except DAMAGE:
        raise RanktraceError(f"{path} is cut off, or was not written by ranktrace") from None
    check_format(number, path)
    return data


def _read_launch(path: Path) -> Launch:
    try:
        data = json.loads(path.read_bytes())
        known = {name: data[name] for name in dataclasses.asdict(Launch())}
        for name, default in dataclasses.asdict(Launch()).items():
            optional(known[name], int) if default is None else typed(known[name], type(default))
        for text in known["command"] + known["notes"] + known["probe_faults"]:
            typed(text, str)
        return Launch(**known)
    except DAMAGE:
        raise RanktraceError(f"{path} is cut off or damaged") from None


class FolderReader:
    """Remembers the tables it has parsed, so that the watcher can read a live run many times a second."""

    def __init__(self, folders: list[Path], own_launch: Launch | None = None) -> None:
        self._folders = folders
        self._own_launch = own_launch  # A launcher trusts its memory: its record may not have fitted on the disk.
        self._readers: dict[Path, TraceReader] = {}
        self._pool: dict[Any, Any] = {}
        self._ends: dict[Path, tuple[int, list[dict[str, Any]]]] = {}

    def _find(self, pattern: str) -> list[Path]:
        return sorted({path.name: path for folder in self._folders for path in folder.glob(pattern)}.values())

    def read(self, tail: int | None = None, values: bool = True) -> Recording:
        launches = {launch.id: launch for launch in map(_read_launch, self._find("launch-*.json"))}
        if self._own_launch:
            launches[self._own_launch.id] = self._own_launch
        recording = Recording(launches=sorted(launches.values(), key=lambda launch: launch.started))
        recording.read_by = self._own_launch.id if self._own_launch else ""
        # Before the traces, so that a rank that has ended is never seen without its last records.
        ends = {path.stem: self._read_ends(path) for path in self._find(f"{layout.TRACE_FOLDER}/*{layout.ENDS_SUFFIX}")}
        for name, launch in launches.items():
            for entry in ends.get(name, ()):
                if entry["is"] == "abandoned" and not launch.stopped:
                    launch.stopped, launch.stopped_at = "interrupted", entry["time"]
        stops = {launch.id: launch.stopped_at for launch in launches.values() if launch.stopped}
        traces = []
        paths = self._find(_TABLES)
        most_calls, most_values = (limit // max(len(paths), 1) for limit in (MOST_CALLS, MOST_VALUES))
        most_calls = most_calls if tail is None else min(tail, most_calls)
        for path in paths:
            if path not in self._readers:
                self._readers[path] = TraceReader(path, self._pool)
            try:
                traces.append(self._readers[path].read(most_calls, most_values * values, stops))
            except UnreadableTraceError as error:
                recording.unreadable.append(str(error))
        _apply_ends(recording, traces, ends, stops)
        recording.attempts = split_attempts(traces)
        if tail is None:
            for attempt in recording.attempts:
                align_clocks(attempt)
        return recording

    def has_news(self) -> bool:
        """Whether a trace has appeared since the last read, or a rank's probe says that it is blocked."""
        appeared = len(self._find(_TABLES)) != len(self._readers)
        return appeared or any(reader.flags() & layout.BLOCKED for reader in self._readers.values())

    def _read_ends(self, path: Path) -> list[dict[str, Any]]:
        size = path.stat().st_size
        if self._ends.get(path, (None,))[0] != size:
            entries = []
            for line in path.read_bytes().splitlines():
                with contextlib.suppress(*DAMAGE):
                    entry = json.loads(line)
                    typed(entry["is"], str), typed(entry["time"], int)
                    entries.append(entry)
            self._ends[path] = size, entries
        return self._ends[path][1]


def _apply_ends(
    recording: Recording, traces: list[Trace], ends: dict[str, list[dict[str, Any]]], stops: dict[str, int]
) -> None:
    latest = {
        (trace.process["launch"], trace.process["host"], trace.process["pid"]): trace
        for trace in sorted(traces, key=lambda trace: trace.process["started"])
    }
    for launch, entries in ends.items():
        for entry in entries:
            if launch in stops and entry["time"] > stops[launch]:
                continue
            with contextlib.suppress(*DAMAGE):
                trace = latest.get((launch, entry.get("host"), entry.get("pid")))
                if entry["is"] == "failure" and not (trace and entry["time"] > trace.process["started"]):
                    recording.stray_failures.append(parse_failure(entry))
                elif trace:
                    _apply_end(trace, entry)


def _apply_end(trace: Trace, entry: dict[str, Any]) -> None:
    if entry["is"] == "exit":
        trace.exit_time = trace.exit_time or entry["time"]
        if trace.exit_status is None:
            trace.exit_status = optional(entry["status"], int)
    elif entry["is"] == "kill":
        trace.killed_at = trace.killed_at or entry["time"]
    elif entry["is"] == "failure":  # Its probe had given up on the trace by then.
        choose_failure(trace, [*filter(None, [trace.failure]), parse_failure(entry)])
    elif entry["is"] == "fatal" and not (trace.failure and trace.failure.fatal):
        trace.failure = Failure("signal", typed(entry["message"], str), parse_stack(entry["stack"]), trace.pulse)
    elif entry["is"] == "stacks" and entry["count"] == trace.recorded:
        trace.worker_stacks = [parse_stack(stack) for stack in entry["workers"]]
        if entry["main"]:
            trace.whereabouts = Site(parse_stack(entry["main"]), trace.whereabouts.hook if trace.whereabouts else "")
