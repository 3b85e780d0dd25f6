"""How far the replicas are apart, by parameter over steps."""

from __future__ import annotations

import math
from functools import partial

import numpy as np
from matplotlib.colors import to_rgb

from ...diagnose.training.drift import WeightGaps
from ..pixel_figure import PixelPainter, text_width
from .chart import MARGIN, ROW, THEME, Chart, draw_legend, draw_row_labels

_MOST_ROWS, _MOST_COLUMNS = 20, 120
# By the gap, as a multiple of the most that the parameter moves between two checks.
_LEVELS = {"alike": "#d3d7dc", "under 0.1": "#fdb863", "0.1 to 1": "#f4743b", "1 to 10": "#d7301f", "more": "#7f0000"}
_BOUNDS = (0.1, 1, 10)


def draw_drift(gaps: WeightGaps) -> Chart:
    title = f"Drift of {gaps.module.entry.module}, by parameter over steps"
    columns, rows = _chosen_checks(gaps), _chosen_parameters(gaps)
    caption = (
        "Each column is a check of the weights. The colour is the largest gap between two ranks, as a multiple of how "
        "far the parameter moves between checks. A parameter is blank where it was not being trained."
    )
    if len(rows) < len(gaps.parameters):
        caption += f" Shown are {len(rows)} of {len(gaps.parameters):,} parameters, those that differed first."
    if len(columns) < len(gaps.steps):
        caption += f" Shown are {len(columns)} of {len(gaps.steps):,} checks."
    return Chart(title, caption, partial(_paint, gaps, columns, rows))


def _paint(gaps: WeightGaps, columns: np.ndarray, rows: np.ndarray, painter: PixelPainter, top: float) -> float:
    with np.errstate(all="ignore"):
        levels = np.where(gaps.differs, 1 + np.digitize(gaps.gaps / gaps.movement, _BOUNDS), 0)
    levels[np.isnan(gaps.gaps)] = len(_LEVELS)
    colours = np.array([to_rgb(colour) for colour in (*_LEVELS.values(), THEME.paper)])

    left = draw_row_labels(painter, [gaps.parameters[row].name for row in rows], top)
    right, bottom = painter.width - MARGIN, top + ROW * len(rows)
    image = colours[levels[np.ix_(columns, rows)].T]
    painter.axes.imshow(image, extent=(left, right, bottom, top), aspect="auto", interpolation="nearest")
    cell, tick_width = (right - left) / len(columns), text_width(f"{max(gaps.steps):,}", 11)
    for row in range(1, len(rows)):
        painter.line([left, right], [top + ROW * row] * 2, THEME.paper, 2)
    for at in range(0, len(columns), math.ceil((tick_width + 30) / cell)):
        if (x := left + (at + 0.5) * cell) + tick_width / 2 <= painter.width:
            painter.line([x, x], [bottom, bottom + 4], THEME.link)
            painter.text(x, bottom + 13, f"{gaps.steps[columns[at]]:,}", 11, THEME.faint, ha="center")
    painter.text((left + right) / 2, bottom + 29, "after step", 11, THEME.faint, ha="center")
    if gaps.onset is not None:
        x = left + cell * np.searchsorted(columns, gaps.onset)
        painter.line([x, x], [top - 5, bottom], THEME.ink, 1.5)
    return draw_legend(painter, bottom + 52, _LEVELS)


def _chosen_checks(gaps: WeightGaps) -> np.ndarray:
    """Evenly spread, and those on either side of the onset. One after training may show weights loaded since."""
    count = len(gaps.steps) - (gaps.ends_with_last_check and gaps.onset != len(gaps.steps) - 1 and len(gaps.steps) > 1)
    spread = np.linspace(0, count - 1, min(count, _MOST_COLUMNS)).round().astype(int)
    return np.union1d(spread, [] if gaps.onset is None else [max(gaps.onset - 1, 0), gaps.onset]).astype(int)


def _chosen_parameters(gaps: WeightGaps) -> np.ndarray:
    first_difference = np.where(gaps.differs.any(axis=0), gaps.differs.argmax(axis=0), len(gaps.steps))
    return np.sort(np.argsort(first_difference, kind="stable")[:_MOST_ROWS])
