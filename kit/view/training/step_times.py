"""Each rank's step, split into loading, computing and waiting."""

from __future__ import annotations

import numpy as np

from ...diagnose.training.timing import StepTimes
from ..palette import PURPOSES
from ..pixel_figure import text_width
from .chart import MARGIN, TOP, WIDTH, Chart, draw_legend, draw_row_labels, titled_painter

_MOST_RANKS, _ROW = 16, 28
_PARTS = {"loading": PURPOSES["log"], "computing": PURPOSES["gradients"], "waiting": PURPOSES["framework"]}


def draw_step_times(times: StepTimes) -> Chart:
    split, ranks = times.split() * 1000, times.module.ranks
    step = float(split[0].sum())
    title = f"Where each rank spends a step of {_milliseconds(step)}"
    by_waiting = np.argsort(split[:, 2], kind="stable")
    rows = np.union1d(by_waiting[: _MOST_RANKS // 2], by_waiting[-_MOST_RANKS // 2 :])

    painter = titled_painter(title)
    left = draw_row_labels(painter, [f"rank {ranks[row]}" for row in rows], TOP, _ROW)
    scale = (WIDTH - MARGIN - left) / step
    for number, row in enumerate(rows):
        x, y = left, TOP + _ROW * number
        for spent, (fill, ink) in zip(split[row], _PARTS.values(), strict=True):
            painter.box(x, y + 2, spent * scale, _ROW - 4, fill)
            if text_width(label := _milliseconds(spent), 11) + 8 < spent * scale:
                painter.text(x + spent * scale / 2, y + _ROW / 2, label, 11, ink, ha="center")
            x += spent * scale
    bottom = TOP + _ROW * len(rows)
    draw_legend(painter, left, bottom + 18, {name: fill for name, (fill, _) in _PARTS.items()})

    caption = (
        f"The mean of {times.usual.sum():,} usual steps. Loading is the time in the data loader, and waiting the time "
        "until the last rank reaches a collective. Computing is all the rest, communication included."
    )
    if len(rows) < len(ranks):
        caption += f" Shown are {len(rows)} of {len(ranks):,} ranks: those that wait least and most."
    return Chart(title, caption, painter.finish(bottom + 36))


def _milliseconds(time: float) -> str:
    return f"{time:,.0f} ms" if time >= 10 else f"{time:.1f} ms"
