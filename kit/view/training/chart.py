"""What the training pictures share: their frame, and their forms in a notebook and a page."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from markupsafe import Markup
from matplotlib.figure import Figure

from ...privacy.scrubber import Scrubber
from ..page import cell_output, render
from ..palette import THEMES
from ..pixel_figure import PixelPainter, data_uri, fitting, text_width
from ..short_names import short_forms

WIDTH, PHONE_WIDTH, MARGIN, ROW = 800, 360, 14, 22
THEME = THEMES["light"]


@dataclass(frozen=True, repr=False)
class Chart:
    """`caption` says how to read the figure, and what it leaves out.

    `paint` draws what goes under the title, from a given height on, and returns the height at which it ended.
    """

    title: str
    caption: str
    paint: Callable[[PixelPainter, float], float]

    @cached_property
    def figure(self) -> Figure:
        return self.draw(WIDTH)

    def draw(self, width: int) -> Figure:
        painter = PixelPainter(width, THEME)
        y = painter.paragraph(MARGIN, 18, Scrubber().line(self.title), width - 2 * MARGIN, 14, THEME.ink, bold=True)
        return painter.finish(self.paint(painter, y + 2))

    def markup(self) -> Markup:
        wide, narrow = ((Markup(data_uri(self.draw(width))), width) for width in (WIDTH, PHONE_WIDTH))
        return render("figures.html", "chart", *wide, *narrow, self.title, self.caption)

    def _repr_html_(self) -> str:
        return cell_output(self.markup())

    def __repr__(self) -> str:
        return Scrubber().line(f"{self.title}. {self.caption}", 1000)


def draw_row_labels(painter: PixelPainter, labels: list[str], top: float, row: float = ROW) -> float:
    """Returns the x at which the rows begin."""
    labels = list(map(Scrubber().line, labels))
    forms = short_forms(labels)
    shown = [fitting(forms[label], 0.42 * painter.width, 12) for label in labels]
    left = MARGIN + max(60, *(text_width(label, 12) for label in shown)) + 10
    for number, label in enumerate(shown):
        painter.text(left - 10, top + (number + 0.5) * row, label, 12, THEME.ink, ha="right")
    return left


def draw_legend(painter: PixelPainter, y: float, colours: dict[str, str]) -> float:
    """Returns the height at which it ended."""
    x = float(MARGIN)
    for label, colour in colours.items():
        if x + 17 + text_width(label, 11.5) > painter.width - MARGIN:
            x, y = MARGIN, y + 20
        painter.box(x, y - 6, 12, 12, colour)
        painter.text(x + 17, y, label, 11.5, THEME.ink)
        x += text_width(label, 11.5) + 36
    return y + 18
