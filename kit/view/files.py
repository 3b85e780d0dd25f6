"""Writes the files of the views."""

from __future__ import annotations

import os
from pathlib import Path

from ..errors import RanktraceError


def write_file(path: str | os.PathLike[str], content: bytes) -> Path:
    """Write `content`, making the folders above it."""
    target = Path(os.path.expanduser(path))
    try:
        if not target.parent.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(content)
    except (OSError, ValueError) as error:
        raise RanktraceError(f"cannot write {target}: {getattr(error, 'strerror', None) or error}") from error
    return target
