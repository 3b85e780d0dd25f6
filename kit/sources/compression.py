"""Opens a file that may be gzipped."""

from __future__ import annotations

import gzip
import io
import zlib
from pathlib import Path

GZIP_DAMAGE = (EOFError, gzip.BadGzipFile, zlib.error)


def open_unpacked(path: Path) -> gzip.GzipFile | io.BufferedReader:
    with open(path, "rb") as file:
        is_gzip = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if is_gzip else open(path, "rb")
