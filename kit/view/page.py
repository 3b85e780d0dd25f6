"""The shell of every HTML file that ranktrace writes."""

from __future__ import annotations

from markupsafe import Markup

from ..privacy.scrubber import Scrubber
from .templates import render

# The timeline's frame inherits this policy, which is why inline scripts are allowed.
POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:; "
    "base-uri 'none'; form-action 'none'"
)


def page(title: str, body_html: str, scrubber: Scrubber) -> str:
    """A whole document, in light and dark, that can make no network request. `body_html` goes in as it is.

    Its foot says how many values `scrubber` has hidden.
    """
    title = scrubber.text(title)
    return str(render("page.html", "page", title, Markup(body_html), Markup(POLICY), Markup(scrubber.tally)))
