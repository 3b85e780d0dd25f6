"""Which ranks saw the same batches."""

from __future__ import annotations

from collections import Counter
from functools import partial

from ...diagnose.training.batches import SampledSteps
from ..pixel_figure import PixelPainter, text_width
from .chart import MARGIN, ROW, THEME, Chart, draw_legend, draw_row_labels

_MOST_RANKS, _MOST_STEPS, _GAP, _CELL = 16, 30, 8, 26
_KINDS = {"its own": "#d3d7dc", "also on another rank": "#fc8d59", "seen in an earlier step": "#56b4e9"}
_OWN, _SHARED, _REPEATED = _KINDS.values()


def draw_batches(sampled: SampledSteps) -> Chart:
    title = f"The batches that each rank gave {sampled.module.entry.module}"
    alike = [rank for ranks in sampled.same_batches()[0] for rank in ranks]
    ranks = sorted(list(dict.fromkeys(alike + sampled.module.ranks))[:_MOST_RANKS])
    caption = "Equal numbers are equal batches. Only the first steps of the first epochs are compared, and a gap "
    caption += "marks a new pass over the loader."
    if len(ranks) < len(sampled.module.ranks):
        caption += f" Shown are {len(ranks)} of {len(sampled.module.ranks):,} ranks."
    return Chart(title, caption, partial(_paint, sampled, ranks))


def _paint(sampled: SampledSteps, ranks: list[int], painter: PixelPainter, top: float) -> float:
    """The steps wrap, as text does, where the figure is too narrow for them."""
    forwards = sampled.of(ranks[0])[:_MOST_STEPS]
    steps = [str(forward.reductions + 1) for forward in forwards]
    cell, height = max(_CELL, *(text_width(step, 10) + 6 for step in steps)), ROW * len(ranks)
    numbers: dict[str, int] = {}
    x = 0.0
    for at, forward in enumerate(forwards):
        gap = _GAP if at and forward.data_pass != forwards[at - 1].data_pass else 0
        if not at or x + gap + cell > painter.width - MARGIN:
            top += height + 32 if at else 0
            x = draw_row_labels(painter, [f"rank {rank}" for rank in ranks], top)
            painter.text(x - 10, top + height + 11, "step", 11, THEME.faint, ha="right")
        x += gap
        seen, ranks_with = set(numbers), Counter(batches[at] for batches in sampled.batches.values())
        for row, rank in enumerate(ranks):
            batch, y = sampled.batches[rank][at], top + ROW * row
            colour = _SHARED if ranks_with[batch] > 1 else _REPEATED if batch in seen else _OWN
            painter.box(x + 1, y + 1, cell - 2, ROW - 2, colour if batch else THEME.band)
            label = str(numbers.setdefault(batch, len(numbers) + 1)) if batch else "?"
            painter.text(x + cell / 2, y + ROW / 2, label, 10.5, THEME.ink, ha="center")
        painter.text(x + cell / 2, top + height + 11, steps[at], 10, THEME.faint, ha="center")
        x += cell
    return draw_legend(painter, top + height + 38, _KINDS)
