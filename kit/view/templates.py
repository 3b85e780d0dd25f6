"""Renders the files of `assets/`, with the verdict's styles and the views' own."""

from __future__ import annotations

from ..verdict.templates import Templates
from ..verdict.verdict import TEMPLATES

_FIGURES = Templates(__package__, "figures.css", base=TEMPLATES)
_TEMPLATES = Templates(__package__, "views.css", base=_FIGURES)
render, cell_output = _TEMPLATES.render, _TEMPLATES.cell_output
