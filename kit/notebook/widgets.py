"""What stands in for a widget in a notebook that has no kernel."""

from __future__ import annotations

from html import escape
from typing import Any


def with_stand_in(widget: Any, sentence: str, **options: Any) -> dict[str, Any]:
    """The widget's output, with `sentence` as its other forms. labextension/ knows ranktrace's by the class "rt"."""
    html = f'<div class="rt"><i>{escape(sentence)}</i></div>'
    return {**widget._repr_mimebundle_(**options), "text/plain": sentence, "text/html": html}
