"""What the training pictures share: their frame, and their forms in a notebook and a page."""

from __future__ import annotations

from dataclasses import dataclass

from markupsafe import Markup
from matplotlib.figure import Figure

from ..palette import THEMES
from ..pixel_figure import PixelPainter, data_uri, fitted, text_width
from ..templates import cell_output, render
from ..wording import one_line

WIDTH, MARGIN, TOP, ROW = 900, 14, 40, 22
THEME = THEMES["light"]


@dataclass(frozen=True, repr=False)
class Chart:
    """`caption` says how to read the figure, and what it leaves out."""

    title: str
    caption: str
    figure: Figure

    def markup(self) -> Markup:
        return render("figures.html", "chart", Markup(data_uri(self.figure)), WIDTH, self.title, self.caption)

    def _repr_html_(self) -> str:
        return cell_output(self.markup())

    def __repr__(self) -> str:
        return one_line(f"{self.title}. {self.caption}", 1000)


def titled_painter(title: str) -> PixelPainter:
    painter = PixelPainter(WIDTH, THEME)
    painter.text(MARGIN, 18, fitted(one_line(title), WIDTH - 2 * MARGIN, 14, bold=True), 14, THEME.ink, bold=True)
    return painter


def draw_row_labels(painter: PixelPainter, labels: list[str], top: float, row: float = ROW) -> float:
    """Returns the x at which the rows begin."""
    shown = [fitted(one_line(label), 260, 12) for label in labels]
    left = MARGIN + max(60, *(text_width(label, 12) for label in shown)) + 10
    for number, label in enumerate(shown):
        painter.text(left - 10, top + (number + 0.5) * row, label, 12, THEME.ink, ha="right")
    return left


def draw_legend(painter: PixelPainter, x: float, y: float, colours: dict[str, str]) -> None:
    for label, colour in colours.items():
        painter.box(x, y - 6, 12, 12, colour)
        painter.text(x + 17, y, label, 11.5, THEME.ink)
        x += text_width(label, 11.5) + 36
