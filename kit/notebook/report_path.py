"""The path of a report, which a notebook shows as a link."""

from __future__ import annotations

import os
from html import escape
from pathlib import PosixPath
from urllib.parse import quote

from ..verdict.privacy import scrub


class ReportPath(PosixPath):
    def _repr_html_(self) -> str:
        # Jupyter resolves a link from the notebook's folder, which is where a kernel starts.
        address = quote(scrub(os.path.relpath(self)))
        return f'<a href="./{address}" target="_blank">{escape(scrub(str(self)))}</a>'
