"""Works out what some paths hold, and reads them with the right source."""

from __future__ import annotations

import contextlib
import itertools
from pathlib import Path

import msgspec

from ..errors import RanktraceError
from ..format import files
from ..format.launch import RunFile
from ..model.purposes import ClassifyStack
from ..model.recording import Recording
from .dead_job import read_dead_job
from .decoding import DAMAGE, check_format, parse_object, read_small
from .run_folder import TABLES, FolderReader

# The folder itself, or nodes' folders copied into it.
_DEPTHS = ("", "*/", "*/*/")


def read_paths(paths: list[Path], classify: ClassifyStack) -> Recording:
    try:
        run_files = {path: _run_files(path) for path in paths}
        if all(run_files.values()):
            return _read_run(paths[0], list(dict.fromkeys(itertools.chain(*run_files.values()))), classify)
        if traced := next((path for path, found in run_files.items() if found), None):
            raise RanktraceError(f"{traced} is a run folder, which knows more than any log or dump: name it alone")
        return read_dead_job(paths, classify)
    except OSError as error:
        raise RanktraceError(f"cannot read {error.filename or paths[0]}: {error.strerror}") from None


def _run_files(path: Path) -> list[Path]:
    if not path.exists():
        raise RanktraceError(f"{path} does not exist")
    if not path.is_dir():
        return []
    found = next(filter(None, (sorted(path.glob(depth + files.RUN_FILE)) for depth in _DEPTHS)), [])
    if not found and any(path.glob(TABLES)):
        raise RanktraceError(f"{path} is truncated: it has traces but no {files.RUN_FILE}")
    return found


def _read_run(folder: Path, run_files: list[Path], classify: ClassifyStack) -> Recording:
    jobs, roots = [_read_run_file(path).job for path in run_files], [path.parent for path in run_files]
    if len(roots) > 1 and not all(job and job == jobs[0] for job in jobs) and _share_a_rank(roots, classify):
        raise RanktraceError(f"{folder} holds {len(roots)} separate runs: name one, such as {roots[0]}")
    recording = FolderReader(roots, classify).read()
    if recording.unreadable and not recording.attempts:
        raise RanktraceError(f"{folder} has no readable trace: {recording.unreadable[0]}")
    if not recording.attempts and any(map(_had_ranks, roots)):
        raise RanktraceError(f"{folder} is truncated: its ranks' traces are missing from {files.TRACE_FOLDER}/")
    if not recording.launches:
        raise RanktraceError(f"{folder} is truncated: it has no launch-*.json")
    return recording


def _read_run_file(path: Path) -> RunFile:
    try:
        fields = parse_object(read_small(path))
        check_format(msgspec.convert(fields["format"], int), path)
        return msgspec.convert(fields, RunFile)
    except DAMAGE:
        raise RanktraceError(f"{path} is cut off, or was not written by ranktrace") from None


def _had_ranks(root: Path) -> bool:
    with contextlib.suppress(OSError, *DAMAGE):
        return parse_object(read_small(root / files.VERDICT_FILE))["ranks"] > 0
    return False


def _share_a_rank(roots: list[Path], classify: ClassifyStack) -> bool:
    """The nodes of one job have different ranks."""
    seen: set[int] = set()
    for root in roots:
        ranks = {trace.rank for trace in FolderReader([root], classify).read(tail=0, values=False).traces} or {0}
        if seen & ranks:
            return True
        seen |= ranks
    return False
