"""The path of a report, which a notebook shows as a link."""

from __future__ import annotations

import os
from html import escape
from pathlib import PosixPath
from urllib.parse import quote

from ..privacy.scrubber import Scrubber


class ReportPath(PosixPath):
    def _repr_html_(self) -> str:
        # Jupyter resolves a link from the notebook's folder, which is where a kernel starts.
        address = quote(Scrubber().text(os.path.relpath(self)))
        return f'<a href="./{address}" target="_blank">{escape(Scrubber().text(str(self)))}</a>'
