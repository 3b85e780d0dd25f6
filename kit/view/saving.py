"""Writes the files of the views."""

from __future__ import annotations

import mimetypes
import os
from pathlib import Path

from ..errors import RanktraceError

HTML, JSON = (".html", ".htm"), (".json",)
# Formats that Python's own table lacks, in some of its versions or in all.
_MORE_FORMATS = (
    *(".md", ".markdown", ".rst", ".ipynb", ".docx", ".odt", ".rtf", ".xlsx", ".pptx", ".epub", ".xhtml", ".mhtml"),
    *(".yaml", ".yml", ".toml", ".jsonl", ".log", ".parquet", ".sqlite", ".pkl", ".pickle", ".pt", ".pth", ".ckpt"),
    *(".npy", ".npz", ".pb", ".pftrace", ".perfetto-trace", ".webp", ".zst", ".7z"),
)


def refuse_other_format(path: str | os.PathLike[str], suffixes: tuple[str, ...]) -> None:
    """Raise if the name promises a format other than that of `suffixes`. One such as `run-0.1` promises none."""
    suffix, known = Path(path).suffix.lower(), mimetypes.MimeTypes()  # Not the system's table, which varies.
    formats = {*known.types_map[True], *known.types_map[False], *known.encodings_map, *known.suffix_map, *_MORE_FORMATS}
    if suffix in formats and suffix not in suffixes:
        advice = ", and print it to PDF from a browser" if suffix == ".pdf" and suffixes == HTML else ""
        written, promised = suffixes[0][1:].upper(), suffix[1:].upper()
        raise RanktraceError(f"{path} would hold {written}, not {promised}: end its name in {suffixes[0]}{advice}")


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
