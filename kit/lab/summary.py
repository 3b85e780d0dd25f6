"""How a notebook ends: the verdicts without and with the fix, and what it takes to repeat a run."""

from __future__ import annotations

from dataclasses import dataclass

from markupsafe import Markup

from ..api import Run
from ..view import tables
from ..view.display import Table, verdict_markup
from ..view.privacy import scrub_command
from ..view.templates import cell_output
from .arithmetic import Check


@dataclass(frozen=True, repr=False)
class Summary:
    before: Run
    after: Run
    check: Check  # of `after`
    note: str = ""

    def __repr__(self) -> str:
        verdicts = f"With stock Lightning\n{self.before.verdict}\n\nWith the fix\n{self.after.verdict}"
        return f"{verdicts}\n{self.check.tally}. {self.note}"

    def _repr_html_(self) -> str:
        layout = Markup("<h4>With stock Lightning</h4>{}<h4>The same script with the fix</h4>{}<p><b>{} {}.</b> {}</p>")
        verdicts = verdict_markup(self.before.verdict), verdict_markup(self.after.verdict)
        return cell_output(layout.format(*verdicts, "✓" if self.check.all_right else "✗", self.check.tally, self.note))


def provenance(run: Run) -> Table:
    """The run's versions and hardware, and the command that reproduces it."""
    commands = dict.fromkeys(scrub_command(launch.command) for launch in run._recording.launches if launch.command)
    rows = [*tables.setting(run._recording).rows, *(["command", command] for command in commands)]
    return Table([], rows, "" if rows else "None of these was recorded.")
