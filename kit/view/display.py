"""Findings, verdicts, runs and tables as a cell's output, and the verdict as Markdown."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from ..verdict.verdict import Finding, Place, Verdict, name_ranks
from .privacy import scrub
from .templates import cell_output, render

if TYPE_CHECKING:
    from ..api import Run


class Table:
    """A small table. Cells are shown as text, whatever they contain; None is blank and floats have six digits."""

    def __init__(self, headers: Sequence[Any], rows: Iterable[Sequence[Any]], caption: str = "") -> None:
        self.headers = list(headers)
        self.rows = [list(row) for row in rows]
        self.caption = caption

    def _texts(self) -> tuple[list[list[str]], list[bool]]:
        """The header and the rows, all of one length, and which columns hold numbers."""
        width = max(map(len, [self.headers, *self.rows]))
        grid = [row + [None] * (width - len(row)) for row in [self.headers, *self.rows]]
        numeric = [any(_is_number(row[column]) for row in grid[1:]) for column in range(width)]
        return [[_cell_text(cell) for cell in row] for row in grid], numeric

    def _markup(self) -> Markup:
        (headers, *rows), numeric = self._texts()
        return render("verdict.html", "table", headers, rows, numeric, self.caption)

    def _repr_html_(self) -> str:
        return cell_output(self._markup())

    def __repr__(self) -> str:
        grid, numeric = self._texts()
        widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
        formats = [f"{'>' if right else '<'}{width or ''}" for right, width in zip(numeric, widths, strict=True)]
        lines = ["  ".join(map(format, row, formats)).rstrip() for row in grid]
        return "\n".join([scrub(self.caption), *lines] if self.caption else lines)


def _is_number(cell: Any) -> bool:
    return isinstance(cell, Real) and not isinstance(cell, bool)


def _cell_text(cell: Any) -> str:
    if _is_number(cell):
        return f"{int(cell):,}" if isinstance(cell, Integral) else f"{float(cell):.6g}"
    return "" if cell is None else scrub(str(cell))


def finding_html(finding: Finding) -> str:
    return cell_output(render("verdict.html", "finding", finding, _other_places(finding)))


def verdict_html(verdict: Verdict) -> str:
    return cell_output(verdict_markup(verdict))


def run_html(run: Run) -> str:
    return cell_output(verdict_markup(run.verdict) + render("verdict.html", "folder", run.folder))


def verdict_markup(verdict: Verdict) -> Markup:
    findings = [(finding, _other_places(finding)) for finding in verdict.findings]
    return render("verdict.html", "verdict", verdict, findings)


def verdict_markdown(verdict: Verdict) -> str:
    """The verdict for a bug report. What came from the run sits in code blocks, where Markdown leaves it alone."""
    blocks = [f"### ranktrace verdict: {verdict.outcome}"]
    for number, finding in enumerate(verdict.findings, 1):
        lines = [
            f"  {name_ranks(place.ranks)}  {place.label}  {place.source}  ({place.note})".removesuffix("  ()")
            for place in _other_places(finding)
        ]
        blocks.append(f"**Finding {number}** ({finding.severity})")
        blocks.append(_fenced("\n".join([str(finding), *(["", *lines] if lines else [])])))
    closing = [verdict.summary, *(f"note: {note}" for note in verdict.notes)]
    if any(closing):
        blocks += ["**Run**", _fenced("\n".join(filter(None, closing)))]
    return "\n\n".join(blocks) + "\n"


def _fenced(text: str) -> str:
    text = scrub(text)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def _other_places(finding: Finding) -> list[Place]:
    """The finding's places that none of its sides shows."""
    shown = {(place.file, place.line) for side in finding.sides for place in side.places}
    return [place for place in finding.places if (place.file, place.line) not in shown]
