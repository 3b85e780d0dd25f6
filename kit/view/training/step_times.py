"""Each rank's step, split into loading, computing and waiting."""

from __future__ import annotations

from functools import partial

import numpy as np

from ...diagnose.training.timing import StepTimes
from ..palette import PURPOSES
from ..pixel_figure import PixelPainter, text_width
from .chart import MARGIN, Chart, draw_legend, draw_row_labels

_MOST_RANKS, _ROW = 16, 28
_PARTS = {"loading": PURPOSES["log"], "computing": PURPOSES["gradients"], "waiting": PURPOSES["framework"]}


def draw_step_times(times: StepTimes) -> Chart:
    split, ranks = times.split() * 1000, times.module.ranks
    title = f"Where each rank spends a step of {_milliseconds(split[0].sum())}"
    by_waiting = np.argsort(split[:, 2], kind="stable")
    rows = np.union1d(by_waiting[: _MOST_RANKS // 2], by_waiting[-_MOST_RANKS // 2 :])
    caption = (
        f"The mean of {times.usual.sum():,} usual steps. Loading is the time in the data loader, and waiting the time "
        "until the last rank reaches a collective. Computing is all the rest, communication included."
    )
    if len(rows) < len(ranks):
        caption += f" Shown are {len(rows)} of {len(ranks):,} ranks: those that wait least and most."
    return Chart(title, caption, partial(_paint, [ranks[row] for row in rows], split[rows]))


def _paint(ranks: list[int], split: np.ndarray, painter: PixelPainter, top: float) -> float:
    left = draw_row_labels(painter, [f"rank {rank}" for rank in ranks], top, _ROW)
    scale = (painter.width - MARGIN - left) / split.sum(axis=1).max()
    for number, parts in enumerate(split):
        x, y = left, top + _ROW * number
        for spent, (fill, ink) in zip(parts, _PARTS.values(), strict=True):
            painter.box(x, y + 2, spent * scale, _ROW - 4, fill)
            if text_width(label := _milliseconds(spent), 11) + 8 < spent * scale:
                painter.text(x + spent * scale / 2, y + _ROW / 2, label, 11, ink, ha="center")
            x += spent * scale
    return draw_legend(painter, top + _ROW * len(ranks) + 18, {name: fill for name, (fill, _) in _PARTS.items()})


def _milliseconds(time: float) -> str:
    return f"{time:,.0f} ms" if time >= 10 else f"{time:.1f} ms"
