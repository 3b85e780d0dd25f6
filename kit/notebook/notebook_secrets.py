"""Learns the secrets of a whole notebook first, since one cell may name what an earlier one shows."""

from __future__ import annotations

import html
import re
from collections.abc import Iterator
from typing import Any

from ..privacy.scrubber import Scrubber
from .notebook_file import RICH_OUTPUTS, outputs_of

_NOT_TEXT = re.compile(r"(?is)<script\b.*?</script>|<style\b.*?</style>|<[a-z/!][^<>]*>\s*")


def scrubber_for(notebook: Any) -> Scrubber:
    scrubber = Scrubber()
    for cell in notebook.cells:
        for text in _texts(cell):
            scrubber.learn_from_text(text)
    return scrubber


def _texts(cell: Any) -> Iterator[str]:
    yield cell.source
    for output in outputs_of(cell):
        if output.output_type in RICH_OUTPUTS:
            yield from (output.data.get(kind, "") for kind in ("text/plain", "text/markdown"))
            yield html.unescape(_NOT_TEXT.sub(" ", output.data.get("text/html", "")))
        else:
            yield output.get("text") or output.get("evalue", "")
