"""One run, or before and after, as one HTML file."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import RanktraceError
from . import stacks, tables
from .comparison import Comparison
from .display import verdict_markdown, verdict_markup
from .files import write_file
from .lanes import Layout
from .page import page
from .privacy import scrub_command, scrub_output
from .templates import render
from .timeline import Timeline

if TYPE_CHECKING:
    from ..api import Run

TAIL_LINES, TAIL_BYTES, LONGEST_LINE = 40, 64_000, 500
MOST_NODES = 4


def write_report(runs: Sequence[Run], path: str | os.PathLike[str]) -> Path:
    """Write a page that makes no network request. docs/views.md lists what it holds."""
    if len(runs) not in (1, 2):
        raise RanktraceError(f"a report is of one run, or of two (before and after), not of {len(runs)}")
    comparison = Comparison(*runs) if len(runs) == 2 else None
    timelines = comparison._timelines if comparison else {"": Timeline(runs[0])}
    parts = [_parts(name, run, timeline) for run, (name, timeline) in zip(runs, timelines.items(), strict=True)]
    counts = comparison._counts if comparison else tables.collective_counts({"collectives": runs[0]._recording})
    outcomes = ", then ".join(run.verdict.outcome for run in runs)
    title = f"{_name(runs[0])}: {outcomes}"
    body = render("report.html", "report", title, parts, counts._markup(), comparison._curves() if comparison else "")
    return write_file(path, page(f"{title} - ranktrace", body).encode())


def _name(run: Run) -> str:
    script = next((launch.script for launch in run._recording.launches if launch.script), "")
    return os.path.basename(script) or ("Flight Recorder dumps" if run._recording.from_dumps else "Run")


def _parts(name: str, run: Run, timeline: Timeline) -> dict[str, Any]:
    recording, layout = run._recording, timeline._layout
    commands = dict.fromkeys(scrub_command(launch.command) for launch in recording.launches if launch.command)
    setting = tables.setting(recording)
    return {
        "name": name,
        "verdict": verdict_markup(run.verdict),
        "markdown": verdict_markdown(run.verdict),
        "timeline": timeline._markup(titled=False),
        "parted": stacks.at_divergence(layout),
        "ended": stacks.at_end(layout),
        "audit": [table._markup() for table in tables.audit(run.values)],
        "setting": setting._markup() if setting.rows else "",
        "commands": list(commands)[:MOST_NODES],
        "cwd": next((launch.cwd for launch in recording.launches if launch.cwd), ""),
        "from_dumps": recording.from_dumps,
        "outputs": _outputs(run.folder, layout),
    }


def _outputs(folder: Path, layout: Layout) -> dict[str, str]:
    """The end of what each lane's rank printed, and of what was printed before there were ranks."""
    tails = {}
    ranks = [lane.trace.rank for lane in layout.lanes] or [0]
    for name, pattern in [*((f"rank {rank}", f"rank{rank}.log") for rank in ranks), ("launcher", "launch-*.log")]:
        if tail := "\n".join(filter(None, map(_tail, sorted(folder.rglob(pattern))[:MOST_NODES]))):
            tails[name] = tail
    return tails


def _tail(log: Path) -> str:
    try:
        with log.open("rb") as file:
            skipped = file.seek(max(log.stat().st_size - TAIL_BYTES, 0))
            text = file.read(TAIL_BYTES).decode(errors="replace")
    except OSError:
        return ""
    # A progress bar redraws its line after a carriage return; a terminal shows only the last state.
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n")]
    if skipped and "\r" not in text.partition("\n")[0].rstrip("\r"):
        del lines[0]  # Cut in the middle, it could hold half a path or a variable that scrubbing would not recognize.
    lines = [line.rstrip() for line in scrub_output("\n".join(lines)).split("\n") if line.strip()]
    return "\n".join(line[:LONGEST_LINE] + "…" * (len(line) > LONGEST_LINE) for line in lines[-TAIL_LINES:])
