"""One run, or before and after, as one HTML file."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..diagnose.diagnosis import Diagnosis
from ..errors import RanktraceError
from ..model.job_log import JobLog
from ..verdict.privacy import counting_secrets, scrub, scrub_command
from ..verdict.verdict import verdict_markup
from . import run_tables, stacks
from .comparison import Comparison
from .files import write_file
from .layout import Layout
from .page import page
from .templates import render
from .timeline import Timeline
from .training.pictures import TrainingPictures

TAIL_LINES, TAIL_BYTES, LONGEST_LINE = 40, 64_000, 500
MOST_NODES = 4
# Their pictures say more than the timeline does, and so come before it.
_PICTURED = ("replica_drift", "same_batches", "same_order", "straggler")


@counting_secrets()
def write_report(runs: Sequence[Diagnosis], path: str | os.PathLike[str]) -> Path:
    """Write a page that makes no network request. docs/views.md lists what it holds."""
    if len(runs) not in (1, 2):
        raise RanktraceError(f"a report is of one run, or of two (before and after), not of {len(runs)}")
    comparison = Comparison(*runs) if len(runs) == 2 else None
    timelines = comparison._timelines if comparison else {"": Timeline(runs[0])}
    parts = [_parts(name, run, timeline) for run, (name, timeline) in zip(runs, timelines.items(), strict=True)]
    counts = comparison._counts if comparison else run_tables.collective_counts({"collectives": runs[0].recording})
    outcomes = ", then ".join(run.verdict.outcome for run in runs)
    title = f"{_name(runs[0])}: {outcomes}"
    body = render("report.html", "report", title, parts, counts.markup(), comparison._curves() if comparison else "")
    return write_file(path, page(f"{title} - ranktrace", body).encode())


def _name(run: Diagnosis) -> str:
    if (log := run.recording.log) and not run.recording.from_dumps:
        return os.path.basename(log.files[0])
    script = next((launch.script for launch in run.recording.launches if launch.script), "")
    return os.path.basename(script) or ("Flight Recorder dumps" if run.recording.from_dumps else "Run")


def _parts(name: str, run: Diagnosis, timeline: Timeline) -> dict[str, Any]:
    recording, layout = run.recording, timeline._layout
    commands = dict.fromkeys(scrub_command(launch.command) for launch in recording.launches if launch.command)
    setting = run_tables.setting(recording)
    return {
        "name": name,
        "verdict": verdict_markup(run.verdict),
        "markdown": run.verdict.to_markdown(),
        "timeline": timeline._markup(titled=False),
        "parted": stacks.at_divergence(layout),
        "ended": stacks.at_end(layout),
        "about_training": any(each.kind in _PICTURED for each in (run.verdict.findings or run.verdict.hints)[:1]),
        "charts": [chart.markup() for chart in TrainingPictures(run).charts],
        "audit": [table.markup() for table in run_tables.audit(run.values)],
        "setting": setting.markup() if setting.rows else "",
        "commands": list(commands)[:MOST_NODES],
        "cwd": next((launch.cwd for launch in recording.launches if launch.cwd), ""),
        "from_dumps": recording.from_dumps,
        "outputs": _ends_of_logs(recording.log) if recording.log else _outputs(run.folder, layout),
    }


def _outputs(folder: Path, layout: Layout) -> dict[str, str]:
    """The end of what each lane's rank printed, and of what was printed before there were ranks."""
    tails = {}
    ranks = [lane.trace.rank for lane in layout.lanes] or [0]
    for name, pattern in [*((f"rank {rank}", f"rank{rank}.log") for rank in ranks), ("launcher", "launch-*.log")]:
        logs = sorted(filter(Path.is_file, folder.rglob(pattern)))
        if tail := "\n".join(filter(None, map(_tail, logs[:MOST_NODES]))):
            tails[name] = tail
    return tails


def _ends_of_logs(log: JobLog) -> dict[str, str]:
    return {name: _last_lines(text, skipped=text.count("\n") > TAIL_LINES) for name, text in log.ends.items()}


def _tail(log: Path) -> str:
    try:
        with log.open("rb") as file:
            skipped = file.seek(max(log.stat().st_size - TAIL_BYTES, 0))
            text = file.read(TAIL_BYTES).decode(errors="replace")
    except OSError:
        return ""
    return _last_lines(text, bool(skipped))


def _last_lines(text: str, skipped: bool) -> str:
    # A progress bar redraws its line after a carriage return; a terminal shows only the last state.
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n")]
    if skipped and "\r" not in text.partition("\n")[0].rstrip("\r"):
        del lines[0]  # Cut in the middle, it could hold half a path or a variable that scrubbing would not recognize.
    lines = [line.rstrip() for line in scrub("\n".join(lines)).split("\n") if line.strip()]
    return "\n".join(line if len(line) <= LONGEST_LINE else line[:LONGEST_LINE] + "…" for line in lines[-TAIL_LINES:])
