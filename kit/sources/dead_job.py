"""Finds the logs and the Flight Recorder dumps of a job that was not traced, among whatever else is kept with them."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from ..errors import RanktraceError
from ..model.purposes import ClassifyStack
from ..model.recording import Recording
from .compression import GZIP_DAMAGE, open_unpacked
from .flight_recorder import read_dumps
from .flight_recorder_files import load_dumps
from .logs.job import read_logs

MOST_FILES = 50_000
_DEEPEST = 6
_NOT_LOGS = (
    *(".py", ".sh", ".sbatch", ".slurm", ".ipynb", ".md", ".rst", ".html", ".cpp", ".h"),
    *(".json", ".yaml", ".yml", ".toml", ".csv", ".tsv"),
)
_INSTALLED = ("site-packages", "node_modules", "__pycache__")


def read_dead_job(paths: list[Path], classify: ClassifyStack) -> Recording:
    found = list({file.resolve(): file for path in paths for file in _files(path)}.values())
    dumps = load_dumps(found)
    # A file that the user names is read whatever it is called.
    named = set(paths)
    texts = [path for path in dumps.others if path in named or not path.name.removesuffix(".gz").endswith(_NOT_LOGS)]
    log = read_logs([path for path in texts if _is_text(path)])
    if not dumps.dumps and not log:
        raise RanktraceError(_refusal(paths, [reason for _, reason in dumps.refused.values()]))
    recording = read_dumps(dumps, classify) if dumps.dumps else Recording()
    recording.log = log
    return recording


def _files(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
        return
    if not path.is_dir():
        raise RanktraceError(f"{path} is a pipe or a device: save the output to a file first")
    os.listdir(path)  # os.walk would keep quiet about a folder that cannot be read.
    count = 0
    for folder, inner, names in os.walk(path):
        is_deep = len(Path(folder).relative_to(path).parts) >= _DEEPEST
        inner[:] = [] if is_deep else sorted(name for name in inner if name[0] != "." and name not in _INSTALLED)
        count += len(names) + 1
        if count > MOST_FILES:
            raise RanktraceError(f"{path} holds more than {MOST_FILES:,} files: name the job's own logs or dumps")
        files = (Path(folder, name) for name in sorted(names) if name[0] != ".")
        yield from (file for file in files if file.is_file() and os.access(file, os.R_OK))


def _is_text(path: Path) -> bool:
    """Not a checkpoint or an archive. A log may have NUL bytes, and stray ones that are not UTF-8."""
    try:
        with open_unpacked(path) as file:
            start = file.read(1024)
    except GZIP_DAMAGE:
        return True  # The reader says what is wrong with it.
    is_archive = start[257:262] == b"ustar" or start.startswith((b"PK\x03\x04", b"\x80"))
    return not is_archive and sum(0 < byte < 7 or 15 < byte < 27 for byte in start) * 50 <= len(start)


def _refusal(paths: list[Path], reasons: list[str]) -> str:
    """`reasons` say why files that are named like dumps are none."""
    path = paths[0]
    if len(paths) > 1:
        return f"none of these {len(paths)} paths holds a run, a distributed job's log or a Flight Recorder dump"
    if path.is_dir():
        neither = f"{path} is neither a run folder nor a folder of a job's logs or Flight Recorder dumps"
        return f"{neither}: {reasons[0]}" if reasons else neither
    if not _is_text(path):
        return reasons[0] if reasons else f"{path} is not text: if it is an archive, unpack it and name the folder"
    cause = "it has no line from torch, NCCL, Gloo, a launcher or SLURM" if path.stat().st_size else "it is empty"
    return f"{path} is a file, but no distributed job's log and no Flight Recorder dump: {cause}"
