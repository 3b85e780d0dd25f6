"""Draws a layout with matplotlib. assets/timeline-draw.js draws the same picture on a canvas."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..model.purposes import KINDS
from .lanes import BAND_HEIGHT, BOX_HEIGHT, Lane, Layout
from .palette import PURPOSES, Theme
from .sketch import Sketch, fitted, text_width, wrapped
from .stretch import Window
from .wording import FAILED, FATES, FINISHED, UNFINISHED

WIDTH, MARGIN, LEFT, RIGHT, BREAK, WIDEST_BOX = 1080, 14, 92, 200, 50, 110
# More collectives than this in one lane of a window are summed up, not drawn one by one.
MOST_BOXES = 260
KEY_TO_READING = (
    "Each box is a collective: a call that every rank of a group must make. "
    "Lines join the calls that were paired up, and those should be for the same thing."
)
AXIS_NAMES = {"sequence": "collectives, in order", "time": "seconds from the first collective"}


@dataclass
class _Panel:
    """A window of the run, and the pixels that it gets."""

    window: Window
    left: float
    right: float
    timed: bool

    def x(self, value: Any) -> Any:
        low, high = self.window
        return self.left + (value - low) / (high - low) * (self.right - self.left)

    def holds(self, value: float) -> bool:
        return self.window.low <= value < self.window.high

    def spans(self, lane: Lane) -> tuple[np.ndarray, np.ndarray]:
        if self.timed:
            return self.x(lane.start), np.maximum(self.x(lane.end), self.x(lane.start) + 1.5)
        return self.x(lane.column), self.x(lane.column + 1)

    def anchors(self, lane: Lane) -> np.ndarray:
        """Where a collective's line meets its box."""
        return self.x(lane.start) + 1 if self.timed else self.x(lane.column + 0.5)


def draw(layout: Layout, windows: list[Window], axis: str, theme: Theme, title: str) -> Figure:
    return _Drawing(layout, windows, axis, theme).draw(title)


class _Drawing:
    def __init__(self, layout: Layout, windows: list[Window], axis: str, theme: Theme) -> None:
        self.layout, self.axis, self.theme = layout, axis, theme
        self.sketch = Sketch(WIDTH, theme)
        self.top = 0.0
        self.seen: set[str] = set()  # what the legend has to explain
        self.thinned = False
        timed = axis == "time"
        weights = [1.0 if timed else window.high - window.low for window in windows]
        room = WIDTH - LEFT - RIGHT - BREAK * (len(windows) - 1)
        unit = room / sum(weights) if timed else min(room / sum(weights), WIDEST_BOX)
        self.panels, left = [], float(LEFT)
        for window, weight in zip(windows, weights, strict=True):
            self.panels.append(_Panel(window, left, left + unit * weight, timed))
            left += unit * weight + BREAK

    def draw(self, title: str) -> Figure:
        sketch, theme, room, y = self.sketch, self.theme, WIDTH - 2 * MARGIN, 20.0
        for line in wrapped(title, room, 15, bold=True):
            sketch.text(MARGIN, y, line, 15, theme.ink, bold=True)
            y += 21
        if not self.layout.width:
            sketch.text(MARGIN, y + 4, "This run recorded no collectives.", 12, theme.faint)
            return sketch.finish(y + 26)
        sketch.text(MARGIN, y, KEY_TO_READING, 11.5, theme.faint)
        self.top = self._divergence(y + 18)
        for panel in self.panels:
            for lane in self.layout.lanes:
                self._lane(panel, lane)
            self._ticks(panel)
        self._margins()
        y = self._legend(self.top + self.layout.height + 60)
        notes = ["Thinned: each sliver shows the share of each purpose. Faults are always drawn."] * self.thinned
        for line in wrapped(" ".join(notes + self.layout.notes), room, 11):
            y += 19
            sketch.text(MARGIN, y, line, 11, theme.faint)
        return sketch.finish(y + 18)

    def _divergence(self, y: float) -> float:
        """Draw the label and the frame about the faulty column. Returns the top of the lanes."""
        point, alarm = self.layout.divergence, self.theme.alarm
        value = 0.0 if point is None else point.time if self.axis == "time" else point.column
        panel = next((panel for panel in self.panels if panel.holds(value)), None)
        if point is None or panel is None:
            return y + 14
        left, right = panel.x(value), panel.x(value if panel.timed else value + 1)
        middle, height = (left + right) / 2, 25 + 16 * len(point.lines)
        title, lines = fitted(point.title, 700, 12.5, True), [fitted(line, 700, 12) for line in point.lines]
        width = 20 + max(text_width(title, 12.5, True), *(text_width(line, 12) for line in lines))
        x = min(max(middle - width / 2, MARGIN), WIDTH - MARGIN - width)
        self.sketch.box(x, y, width, height, self.theme.paper, edgecolor=alarm, linewidth=1.2)
        self.sketch.text(x + 10, y + 13, title, 12.5, alarm, bold=True)
        for number, line in enumerate(lines):
            self.sketch.text(x + 10, y + 30 + 16 * number, line, 12, self.theme.ink)
        top = y + height + 18
        self.sketch.line([middle, middle], [y + height, top - 8], alarm, 1.6)
        self.sketch.line([middle], [top - 8], alarm, marker="v", markersize=6)
        half = max((right - left) / 2, 3)
        self.sketch.box(middle - half, top - 3, 2 * half, self.layout.height + 6, alarm, alpha=0.13, zorder=2.5)
        return top

    def _lane(self, panel: _Panel, lane: Lane) -> None:
        lefts, rights = panel.spans(lane)
        inside = np.flatnonzero((rights > panel.left + 0.01) & (lefts < panel.right - 0.01))
        lefts, rights = np.maximum(lefts, panel.left), np.minimum(rights, panel.right)
        y = self.top + lane.box_y
        self.sketch.line([panel.left, panel.right], [y + BOX_HEIGHT / 2] * 2, self.theme.band, 2, zorder=1)
        self.seen.update(self.layout.kinds[kind].purpose for kind in np.unique(lane.kind[inside]))
        flagged = inside[(lane.fate[inside] != FINISHED) | np.isin(inside, list(lane.marks.values()))]
        if len(inside) > MOST_BOXES:
            self.thinned = True
            self._shares(panel, lane, inside, lefts, y)
            self._links(panel, lane, np.intersect1d(flagged, list(lane.marks.values())))
        else:
            self._boxes(lane, inside, lefts, rights, y)
            self._links(panel, lane, inside)
        self._bands(lane, inside, lefts, rights)
        self._faults(lane, flagged, lefts, rights, y)
        for column in [] if panel.timed else filter(panel.holds, lane.absences):
            left, width = panel.x(column) + 1, max(panel.x(column + 1) - panel.x(column) - 2, 5)
            style = {"edgecolor": self.theme.alarm, "linewidth": 1.2, "linestyle": (0, (3, 2))}
            self.sketch.box(left, y, width, BOX_HEIGHT, self.theme.paper, **style)
            for word, offset in (("never", 13), ("came", 27)) if width > 34 else ():
                self.sketch.text(left + width / 2, y + offset, word, 10.5, self.theme.alarm, ha="center")

    def _boxes(self, lane: Lane, inside: np.ndarray, lefts: np.ndarray, rights: np.ndarray, y: float) -> None:
        """A bar for each run of collectives with one purpose, and under it a box for each op."""
        kinds, half = [self.layout.kinds[kind] for kind in lane.kind[inside]], BOX_HEIGHT / 2
        steps = lane.steps(inside)[0]
        # Boxes that are apart, in time or around another rank's collectives, do not share a bar.
        apart = np.cumsum(np.r_[0, np.abs(lefts[inside][1:] - rights[inside][:-1]) > 12])[: len(inside)]
        runs = [(k.purpose, k.name, k.hook, step, gap) for k, step, gap in zip(kinds, steps, apart, strict=True)]
        for (purpose, name, *_), left, right in _runs(runs, lefts[inside], rights[inside]):
            self._labelled(left, right, y, half, name, purpose, 11)
        for kind, at in zip(kinds, inside, strict=True):
            if lane.fate[at] == FINISHED:
                self._labelled(lefts[at], rights[at], y + half + 1, half - 1, kind.op, kind.purpose, 10)

    def _labelled(self, left: float, right: float, y: float, height: float, text: str, kind: str, size: float) -> None:
        fill, ink = PURPOSES[kind]
        gap = 1 if right - left > 8 else 0.2
        self.sketch.box(left + gap, y, right - left - 2 * gap, height, fill)
        room = right - left - 5
        size = size if text_width(text, size) <= room else 9
        self.sketch.text((left + right) / 2, y + height / 2, fitted(text, room, size), size, ink, ha="center")

    def _shares(self, panel: _Panel, lane: Lane, inside: np.ndarray, lefts: np.ndarray, y: float) -> None:
        purposes = np.array([list(PURPOSES).index(kind.purpose) for kind in self.layout.kinds])[lane.kind[inside]]
        slivers = int((panel.right - panel.left) / 4)
        width = (panel.right - panel.left) / slivers
        sliver = np.minimum((lefts[inside] - panel.left) // width, slivers - 1).astype(np.int64)
        counts = np.bincount(sliver * len(PURPOSES) + purposes, minlength=slivers * len(PURPOSES)).reshape(slivers, -1)
        heights = BOX_HEIGHT * counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        at, purpose = np.nonzero(counts)
        left, bottom = panel.left + at * width, y + np.cumsum(heights, axis=1)[at, purpose]
        right, top = left + width, bottom - heights[at, purpose]
        corners = np.array([(left, top), (right, top), (right, bottom), (left, bottom)]).transpose(2, 0, 1)
        fills = np.array([fill for fill, _ in PURPOSES.values()])[purpose].tolist()
        self.sketch.axes.add_collection(
            PolyCollection(list(corners), facecolors=fills, linewidths=0, antialiaseds=False, zorder=3)
        )

    def _bands(self, lane: Lane, inside: np.ndarray, lefts: np.ndarray, rights: np.ndarray) -> None:
        if not len(inside):
            return
        lefts, rights = lefts[inside], rights[inside]
        steps, labels = lane.steps(inside)
        hooks = [self.layout.kinds[kind].hook for kind in lane.kind[inside]] if len(inside) <= 4 * MOST_BOXES else []
        names = [labels[step] for step in steps[: 4 * MOST_BOXES]]
        if labels and not hooks:
            # Too many steps to tell apart, so the row shows epochs.
            epochs = lane.trace.calls["epoch"][lane.rows[inside]]
            firsts = np.flatnonzero(np.r_[True, epochs[1:] != epochs[:-1]])
            names = [f"epoch {epoch}" if epoch >= 0 else "" for epoch in epochs[firsts]]
            lefts, rights = lefts[firsts], np.maximum.reduceat(rights, firsts)
        rows = {
            "step": (lane.step_y, [(name,) for name in names]),
            "hook": (lane.hook_y, zip(hooks, names, strict=False)),
        }
        for y, runs in (rows[band] for band in self.layout.bands):
            for (text, *_), left, right in _runs(list(runs), lefts, rights):
                if text and right - left > 6:
                    y0, room = self.top + y, right - left - 6
                    self.sketch.box(left + 1, y0, right - left - 2, BAND_HEIGHT - 2, self.theme.band, zorder=2.2)
                    shown = text if text_width(text, 10) <= room else fitted(text.split(", ")[-1], room, 10)
                    self.sketch.text((left + right) / 2, y0 + 7.5, shown, 10, self.theme.faint, ha="center")

    def _links(self, panel: _Panel, lane: Lane, chosen: np.ndarray) -> None:
        chosen = chosen[lane.partner[chosen] >= 0] if len(chosen) else np.zeros(0, np.int64)
        for below in np.unique(lane.partner_lane[chosen]):
            other, mine = self.layout.lanes[below], chosen[lane.partner_lane[chosen] == below]
            # A line that passes a lane goes beside the middle and in front, so as not to seem to end there.
            passes = self.layout.lanes[below - 1] is not lane
            shift = 0 if panel.timed or not passes else 0.42 * (panel.x(1) - panel.x(0))
            ends = np.stack([panel.anchors(lane)[mine], panel.anchors(other)[lane.partner[mine]]], axis=1) + shift
            ys = [self.top + lane.box_y + BOX_HEIGHT, self.top + other.box_y]
            for xs, clash in zip(ends, lane.clash[mine], strict=True):
                if xs.min() < panel.left or xs.max() > panel.right:
                    continue
                self.seen.add("clash" if clash else "pair")
                colour, width = (self.theme.alarm, 2) if clash else (self.theme.link, 1.3)
                self.sketch.line(xs, ys, colour, width, zorder=4 if passes else 2)
                if clash:
                    share = min(0.5, 11 / (ys[1] - ys[0])) if len(self.layout.lanes) > 2 else 0.5
                    self._cross(xs[0] + share * (xs[1] - xs[0]), ys[0] + share * (ys[1] - ys[0]))

    def _cross(self, x: float, y: float) -> None:
        theme = self.theme
        self.sketch.line([x], [y], theme.alarm, marker="X", markersize=11, markeredgecolor=theme.paper, zorder=6)

    def _faults(self, lane: Lane, flagged: np.ndarray, lefts: np.ndarray, rights: np.ndarray, y: float) -> None:
        # An NCCL rank can run thousands of collectives ahead. One of each fate for each few pixels draws them all.
        _, firsts = np.unique((lefts[flagged] // 4).astype(np.int64) * len(FATES) + lane.fate[flagged], True)
        for at in flagged[firsts]:
            left, width, fate = lefts[at] + 1, rights[at] - lefts[at] - 2, lane.fate[at]
            kind, top, height = self.layout.kinds[lane.kind[at]], y + BOX_HEIGHT / 2 + 1, BOX_HEIGHT / 2 - 1
            if width < 7:
                left, width, top, height = left + width / 2 - 3.5, 7, y, BOX_HEIGHT
            if fate == FINISHED:
                fill = PURPOSES[kind.purpose][0]
                self.sketch.box(left, top, width, height, fill, edgecolor=self.theme.alarm, linewidth=1.6, zorder=5)
                continue
            self.seen.add(FATES[fate])
            self._hatch(left, top, width, height, fate)
            if text := fitted(kind.op, width - 3, 9.5):
                room = text_width(text, 9.5) + 3
                self.sketch.box(left + (width - room) / 2, top + 3.5, room, height - 7, self.theme.paper, zorder=9)
                self.sketch.text(left + width / 2, top + height / 2, text, 9.5, self.theme.ink, ha="center", zorder=10)

    def _hatch(self, x: float, y: float, width: float, height: float, fate: int) -> None:
        style = {"edgecolor": self.theme.alarm, "linewidth": 1.2, "zorder": 5}
        fill, hatch = (self.theme.paper, "//////") if fate == UNFINISHED else (self.theme.alarm, None)
        self.sketch.box(x, y, width, height, fill, hatch=hatch, **style)

    def _ticks(self, panel: _Panel) -> None:
        y, (low, high) = self.top + self.layout.height + 8, panel.window
        self.sketch.line([panel.left, panel.right], [y, y], self.theme.link, 0.8)
        most = max(
            int((panel.right - panel.left) / (90 if panel.timed or high + self.layout.first_number > 9999 else 44)), 1
        )
        shift = 0 if panel.timed else self.layout.first_number - 0.5
        values = MaxNLocator(most, integer=not panel.timed, steps=[1, 2, 5, 10]).tick_values(low + shift, high + shift)
        digits = max(0, -int(np.floor(np.log10(values[1] - values[0]) + 1e-6))) if panel.timed else 0
        for value in values:
            if low <= value - shift <= high and value >= 0:
                x = panel.x(value - shift)
                self.sketch.line([x, x], [y, y + 4], self.theme.link, 0.8)
                self.sketch.text(x, y + 13, f"{value:,.{digits}f}", 10, self.theme.faint, ha="center")

    def _margins(self) -> None:
        sketch, theme, layout, last = self.sketch, self.theme, self.layout, self.panels[-1]
        sketch.text(
            (LEFT + last.right) / 2,
            self.top + layout.height + 37,
            AXIS_NAMES[self.axis],
            10.5,
            theme.faint,
            ha="center",
        )
        if len(self.panels) > 1:
            first = self.panels[0]
            skipped = "" if last.timed else f"{int(last.window.low - first.window.high):,}"
            for number, word in enumerate(("\u00b7 \u00b7 \u00b7", skipped, "more" if skipped else "later")):
                y = self.top + layout.height / 2 - 14 + 14 * number
                sketch.text(first.right + BREAK / 2, y, word, 10, theme.faint, ha="center")
        x = last.right + 14
        sketch.text(x, self.top + layout.height + 37, "how each rank ended", 10.5, theme.faint)
        for lane in layout.lanes:
            y = self.top + lane.box_y
            lines = lane.label_lines
            for number, line in enumerate(lines):
                sketch.text(
                    MARGIN, y + BOX_HEIGHT / 2 + 15 * (number - (len(lines) - 1) / 2), line, 12, theme.ink, True
                )
            for band in layout.bands:
                band_y = self.top + (lane.step_y if band == "step" else lane.hook_y)
                sketch.text(LEFT - 6, band_y + 7.5, band, 9.5, theme.faint, ha="right")
            title, details, alarming, _ = lane.ending
            y += BOX_HEIGHT / 2 - 7 * len(details)
            room = WIDTH - x - 6
            sketch.text(x, y, fitted(title, room, 11, alarming), 11, theme.alarm if alarming else theme.ink, alarming)
            for number, detail in enumerate(details, 1):
                sketch.text(x, y + 14 * number, fitted(detail, room, 10.5), 10.5, theme.ink)

    def _legend(self, y: float) -> float:
        names = {**KINDS, "pair": "paired", "clash": "paired, but not the same", **{fate: fate for fate in FATES[1:]}}
        x = float(MARGIN)
        for entry, name in names.items():
            if entry not in self.seen:
                continue
            if x + 20 + text_width(name, 11) > WIDTH - MARGIN:
                x, y = MARGIN, y + 20
            if entry in PURPOSES:
                self.sketch.box(x, y - 6, 14, 12, PURPOSES[entry][0])
            elif entry == "pair":
                self.sketch.line([x + 9, x + 9], [y - 7, y + 7], self.theme.link, 1.3)
            elif entry == "clash":
                self._cross(x + 7, y)
            else:
                self._hatch(x, y - 6, 14, 12, FAILED if entry == FATES[FAILED] else UNFINISHED)
            self.sketch.text(x + 20, y, name, 11, self.theme.ink)
            x += 40 + text_width(name, 11)
        return y


def _runs(keys: Sequence[tuple], lefts: np.ndarray, rights: np.ndarray) -> Iterator[tuple[tuple, float, float]]:
    """Each stretch of equal keys, with its extent."""
    at = 0
    for key, members in groupby(keys):
        count = len(list(members))
        yield key, float(lefts[at : at + count].min()), float(rights[at : at + count].max())
        at += count
