"""Two runs side by side."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from markupsafe import Markup

from ...diagnosis import Diagnosis
from ...privacy.scrubber import Scrubber
from ...verdict.verdict import title_of, verdict_markup
from ..page import cell_output, render
from ..pixel_figure import data_uri
from ..table import Table
from ..timeline.timeline import Timeline
from . import curves, run_tables


def before_and_after(runs: Sequence[Diagnosis]) -> list[Diagnosis]:
    """A shell sorts names, not times. So where only one of the runs has the fix, the one that began first is first."""
    starts = {run: min((launch.started for launch in run.recording.launches), default=0) for run in runs}
    fixes = {run.recording.has_fix(run.recording.attempt) for run in runs}
    return sorted(runs, key=starts.__getitem__) if len(fixes) == 2 and all(starts.values()) else list(runs)


class Comparison:
    """Before and after: verdicts, timelines, collective counts by purpose, and each logged value's curve."""

    def __init__(self, before: Diagnosis, after: Diagnosis) -> None:
        self._scrubber = Scrubber.knowing(before.scrubber, after.scrubber)
        self._runs = {"before": before.scrubbed_by(self._scrubber), "after": after.scrubbed_by(self._scrubber)}

    @cached_property
    def _timelines(self) -> dict[str, Timeline]:
        """A run with nothing to point at opens on the moment at which the other went wrong."""
        before, after = self._runs.values()
        return {
            "before": Timeline(before, around=after if before.verdict.ok and not after.verdict.ok else None),
            "after": Timeline(after, around=before if after.verdict.ok and not before.verdict.ok else None),
        }

    @cached_property
    def _counts(self) -> Table:
        return run_tables.collective_counts({name: run.recording for name, run in self._runs.items()})

    def _curves(self) -> Markup:
        before, after = self._runs.values()
        figures, left_out = curves.draw(before.values, after.values, self._scrubber)
        return render("figures.html", "curves", [Markup(data_uri(chart)) for chart in figures], curves.WIDTH, left_out)

    def _repr_html_(self) -> str:
        verdicts = {name: verdict_markup(run.verdict) for name, run in self._runs.items()}
        timelines = {name: timeline._markup(titled=False) for name, timeline in self._timelines.items()}
        return cell_output(
            render("report.html", "comparison", verdicts, timelines, self._counts.markup(), self._curves())
        )

    def __repr__(self) -> str:
        lines = []
        for name, run in self._runs.items():
            lines.append(f"{name}: {title_of(run.verdict)}, {len(run.values):,} logged values")
            lines += [f"  {finding.headline}" for finding in run.verdict.findings]
        return self._scrubber.text("\n".join([*lines, "", repr(self._counts)]))
