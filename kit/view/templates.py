"""Renders the files of `assets/`. Every value that is not already markup is scrubbed and escaped on its way in."""

from __future__ import annotations

import re
from functools import cache
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup

from ..verdict.verdict import name_ranks
from .privacy import scrub


@cache
def asset(name: str) -> Markup:
    return Markup((resources.files(__package__) / "assets" / name).read_text(encoding="utf-8"))


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: str(asset(name))),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else scrub(str(value)),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["asset"] = asset
    environment.filters["ranks"] = name_ranks
    return environment


def render(template: str, macro: str, *args: Any) -> Markup:
    """Call one macro of a template."""
    return Markup(getattr(_environment().get_template(template).module, macro)(*args))


def cell_output(body: Markup) -> str:
    """`body` with its styles, as a notebook cell's output. The two "ignore" classes keep MathJax off `$x$`."""
    style = re.sub(r"/\*.*?\*/|\n\s*", "", str(asset("views.css")), flags=re.DOTALL)
    return f'<div class="rt tex2jax_ignore mathjax_ignore"><style>{style}</style>{body}</div>'
