"""The shell of every HTML file that ranktrace writes."""

from __future__ import annotations

from markupsafe import Markup

from ..verdict.privacy import tally
from .templates import render

# The timeline's frame inherits this policy, which is why inline scripts are allowed.
POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:; "
    "base-uri 'none'; form-action 'none'"
)


def page(title: str, body_html: str) -> str:
    """A whole document, in light and dark, that can make no network request. `body_html` goes in as it is."""
    return str(render("page.html", "page", title, Markup(body_html), Markup(POLICY), tally()))
