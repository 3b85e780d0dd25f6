"""Reads what a rank printed."""

from __future__ import annotations

import io
from pathlib import Path

from ..format.files import LOG_LIMIT

# A log is started again once it has passed its limit, by up to one read of the rank's pipe.
_MOST_BYTES = LOG_LIMIT + (1 << 20)


def read_output(folder: Path, rank: int) -> str:
    logs = sorted(folder.rglob(f"rank{rank}.log"))
    if not logs and rank == 0:  # It never became a rank.
        logs = sorted(folder.rglob("launch-????????.log"))
    return "".join(_end_of(part) for log in logs for part in (log.with_suffix(".earlier.log"), log) if part.is_file())


def _end_of(log: Path) -> str:
    with open(log, "rb") as file:
        file.seek(max(log.stat().st_size - _MOST_BYTES, 0))
        return io.TextIOWrapper(file, encoding="utf-8", errors="replace").read()
