"""Which ranks saw the same batches."""

from __future__ import annotations

from collections import Counter

from ...diagnose.training.batches import SampledSteps
from .chart import MARGIN, ROW, THEME, TOP, WIDTH, Chart, draw_legend, draw_row_labels, titled_painter

_MOST_RANKS, _MOST_STEPS, _GAP, _WIDEST_CELL = 16, 30, 8, 40
_KINDS = {"its own": "#d3d7dc", "also on another rank": "#fc8d59", "seen in an earlier step": "#f0e442"}
_OWN, _SHARED, _REPEATED = _KINDS.values()


def draw_batches(sampled: SampledSteps) -> Chart:
    title = f"The batches that each rank gave {sampled.module.entry.module}"
    alike = [rank for ranks in sampled.same_batches()[0] for rank in ranks]
    ranks = sorted(list(dict.fromkeys(alike + sampled.module.ranks))[:_MOST_RANKS])
    forwards = sampled.of(ranks[0])[:_MOST_STEPS]
    new_pass = [at > 0 and each.data_pass != forwards[at - 1].data_pass for at, each in enumerate(forwards)]

    painter = titled_painter(title)
    x = left = draw_row_labels(painter, [f"rank {rank}" for rank in ranks], TOP)
    cell, bottom = (
        min((WIDTH - MARGIN - left - _GAP * sum(new_pass)) / len(forwards), _WIDEST_CELL),
        TOP + ROW * len(ranks),
    )
    numbers: dict[str, int] = {}
    for at, forward in enumerate(forwards):
        x += _GAP * new_pass[at]
        seen, ranks_with = set(numbers), Counter(batches[at] for batches in sampled.batches.values())
        for row, rank in enumerate(ranks):
            batch, y = sampled.batches[rank][at], TOP + ROW * row
            colour = _SHARED if ranks_with[batch] > 1 else _REPEATED if batch in seen else _OWN
            painter.box(x + 1, y + 1, cell - 2, ROW - 2, colour if batch else THEME.band)
            label = str(numbers.setdefault(batch, len(numbers) + 1)) if batch else "?"
            painter.text(x + cell / 2, y + ROW / 2, label, 10, THEME.ink, ha="center")
        if cell >= 36 or forward.reductions < 999 or not at % 2:
            painter.text(x + cell / 2, bottom + 11, str(forward.reductions + 1), 9.5, THEME.faint, ha="center")
        x += cell
    painter.text(left - 10, bottom + 11, "step", 11, THEME.faint, ha="right")
    draw_legend(painter, left, bottom + 38, _KINDS)

    caption = "Equal numbers are equal batches. Only the first steps of the first epochs are compared, and a gap "
    caption += "marks a new pass over the loader."
    if len(ranks) < len(sampled.module.ranks):
        caption += f" Shown are {len(ranks)} of {len(sampled.module.ranks):,} ranks."
    return Chart(title, caption, painter.finish(bottom + 56))
