"""Draws a layout with matplotlib. assets/timeline-draw.js draws the same picture on a canvas."""

from __future__ import annotations

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..model.purposes import KINDS
from .completion import Completion
from .figure_lanes import LanePainter, Viewport
from .lanes import BOX_HEIGHT
from .layout import Layout
from .palette import PURPOSES, Theme
from .pixel_figure import PixelPainter, fitted, text_width, wrapped
from .windows import Window

WIDTH, MARGIN, LEFT, RIGHT, BREAK, WIDEST_BOX = 1080, 14, 92, 200, 50, 110
KEY_TO_READING = (
    "Each box is a collective: a call that every rank of a group must make. "
    "Lines join the calls that were paired up, and those should be for the same thing."
)
_THINNED = "Thinned: each sliver shows the share of each purpose. Faults are always drawn."
AXIS_NAMES = {"sequence": "collectives, in order", "time": "seconds from the first collective"}


def draw(layout: Layout, windows: list[Window], axis: str, theme: Theme, title: str) -> Figure:
    return _Drawing(layout, windows, axis, theme).draw(title)


class _Drawing:
    def __init__(self, layout: Layout, windows: list[Window], axis: str, theme: Theme) -> None:
        self.layout, self.axis, self.theme = layout, axis, theme
        self.painter = PixelPainter(WIDTH, theme)
        self.top = 0.0
        timed = axis == "time"
        weights = [1.0 if timed else window.high - window.low for window in windows]
        room = WIDTH - LEFT - RIGHT - BREAK * (len(windows) - 1)
        unit = room / sum(weights) if timed else min(room / sum(weights), WIDEST_BOX)
        self.viewports, left = [], float(LEFT)
        for window, weight in zip(windows, weights, strict=True):
            self.viewports.append(Viewport(window, left, left + unit * weight, timed))
            left += unit * weight + BREAK

    def draw(self, title: str) -> Figure:
        painter, theme, room, y = self.painter, self.theme, WIDTH - 2 * MARGIN, 20.0
        for line in wrapped(title, room, 15, bold=True):
            painter.text(MARGIN, y, line, 15, theme.ink, bold=True)
            y += 21
        if not self.layout.width:
            painter.text(MARGIN, y + 4, "This run recorded no collectives.", 12, theme.faint)
            return painter.finish(y + 26)
        painter.text(MARGIN, y, KEY_TO_READING, 11.5, theme.faint)
        self.top = self._divergence(y + 18)
        lanes = LanePainter(self.layout, painter, self.top)
        for viewport in self.viewports:
            for lane in self.layout.lanes:
                lanes.draw(viewport, lane)
            self._ticks(viewport)
        self._margins()
        y = self._legend(lanes, self.top + self.layout.height + 60)
        notes = [_THINNED] if lanes.thinned else []
        for line in wrapped(" ".join(notes + self.layout.notes), room, 11):
            y += 19
            painter.text(MARGIN, y, line, 11, theme.faint)
        return painter.finish(y + 18)

    def _divergence(self, y: float) -> float:
        """Draw the label and the frame about the faulty column. Returns the top of the lanes."""
        point, alarm = self.layout.divergence, self.theme.alarm
        value = 0.0 if point is None else point.time if self.axis == "time" else point.column
        viewport = next((viewport for viewport in self.viewports if viewport.holds(value)), None)
        if point is None or viewport is None:
            return y + 14
        left, right = viewport.x(value), viewport.x(value if viewport.timed else value + 1)
        middle, height = (left + right) / 2, 25 + 16 * len(point.lines)
        title, lines = fitted(point.title, 700, 12.5, True), [fitted(line, 700, 12) for line in point.lines]
        width = 20 + max(text_width(title, 12.5, True), *(text_width(line, 12) for line in lines))
        x = min(max(middle - width / 2, MARGIN), WIDTH - MARGIN - width)
        self.painter.box(x, y, width, height, self.theme.paper, edgecolor=alarm, linewidth=1.2)
        self.painter.text(x + 10, y + 13, title, 12.5, alarm, bold=True)
        for number, line in enumerate(lines):
            self.painter.text(x + 10, y + 30 + 16 * number, line, 12, self.theme.ink)
        top = y + height + 18
        self.painter.line([middle, middle], [y + height, top - 8], alarm, 1.6)
        self.painter.line([middle], [top - 8], alarm, marker="v", markersize=6)
        half = max((right - left) / 2, 3)
        self.painter.box(middle - half, top - 3, 2 * half, self.layout.height + 6, alarm, alpha=0.13, zorder=2.5)
        return top

    def _ticks(self, viewport: Viewport) -> None:
        y, (low, high) = self.top + self.layout.height + 8, viewport.window
        self.painter.line([viewport.left, viewport.right], [y, y], self.theme.link, 0.8)
        most = max(
            int(
                (viewport.right - viewport.left)
                / (90 if viewport.timed or high + self.layout.first_number > 9999 else 44)
            ),
            1,
        )
        shift = 0 if viewport.timed else self.layout.first_number - 0.5
        values = MaxNLocator(most, integer=not viewport.timed, steps=[1, 2, 5, 10]).tick_values(
            low + shift, high + shift
        )
        digits = max(0, -int(np.floor(np.log10(values[1] - values[0]) + 1e-6))) if viewport.timed else 0
        for value in values:
            if low <= value - shift <= high and value >= 0:
                x = viewport.x(value - shift)
                self.painter.line([x, x], [y, y + 4], self.theme.link, 0.8)
                self.painter.text(x, y + 13, f"{value:,.{digits}f}", 10, self.theme.faint, ha="center")

    def _margins(self) -> None:
        painter, theme, layout, last = self.painter, self.theme, self.layout, self.viewports[-1]
        painter.text(
            (LEFT + last.right) / 2,
            self.top + layout.height + 37,
            AXIS_NAMES[self.axis],
            10.5,
            theme.faint,
            ha="center",
        )
        if len(self.viewports) > 1:
            first = self.viewports[0]
            skipped = "" if last.timed else f"{int(last.window.low - first.window.high):,}"
            for number, word in enumerate(("\u00b7 \u00b7 \u00b7", skipped, "more" if skipped else "later")):
                y = self.top + layout.height / 2 - 14 + 14 * number
                painter.text(first.right + BREAK / 2, y, word, 10, theme.faint, ha="center")
        x = last.right + 14
        painter.text(x, self.top + layout.height + 37, "how each rank ended", 10.5, theme.faint)
        for lane in layout.lanes:
            y = self.top + lane.box_y
            lines = lane.label_lines
            for number, line in enumerate(lines):
                painter.text(
                    MARGIN, y + BOX_HEIGHT / 2 + 15 * (number - (len(lines) - 1) / 2), line, 12, theme.ink, True
                )
            for band in layout.bands:
                band_y = self.top + (lane.step_y if band == "step" else lane.hook_y)
                painter.text(LEFT - 6, band_y + 7.5, band, 9.5, theme.faint, ha="right")
            title, details, alarming = lane.final.title, lane.final.details, lane.final.alarming
            y += BOX_HEIGHT / 2 - 7 * len(details)
            room = WIDTH - x - 6
            painter.text(x, y, fitted(title, room, 11, alarming), 11, theme.alarm if alarming else theme.ink, alarming)
            for number, detail in enumerate(details, 1):
                painter.text(x, y + 14 * number, fitted(detail, room, 10.5), 10.5, theme.ink)

    def _legend(self, lanes: LanePainter, y: float) -> float:
        faults = {each.words: each for each in (Completion.UNFINISHED, Completion.FAILED)}
        names = {**KINDS, "pair": "paired", "clash": "paired, but not the same", **{words: words for words in faults}}
        x = float(MARGIN)
        for entry, name in names.items():
            if entry not in lanes.seen:
                continue
            if x + 20 + text_width(name, 11) > WIDTH - MARGIN:
                x, y = MARGIN, y + 20
            if entry in PURPOSES:
                self.painter.box(x, y - 6, 14, 12, PURPOSES[entry][0])
            elif entry == "pair":
                self.painter.line([x + 9, x + 9], [y - 7, y + 7], self.theme.link, 1.3)
            elif entry == "clash":
                lanes.cross(x + 7, y)
            else:
                lanes.hatch(x, y - 6, 14, 12, faults[entry])
            self.painter.text(x + 20, y, name, 11, self.theme.ink)
            x += 40 + text_width(name, 11)
        return y
