"""Keeps a view's file from replacing anything that the view was made from."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from ..diagnosis import Diagnosis
from ..errors import RanktraceError
from ..format import files
from .page import POLICY

CHROME_TRACE_START = '{"displayTimeUnit":"ms","traceEvents":['
_OPENINGS = (CHROME_TRACE_START.encode(), b"\x89PNG", b"%PDF")
_MARKS = (POLICY.encode(), b"<!DOCTYPE svg")
_READ_FROM_A_RUN = ("launch-*", "rank*.log", "restart-*.json", files.VERDICT_FILE, f"{files.TRACE_FOLDER}/*")


def refuse_input_of(runs: Iterable[Diagnosis], output: str | os.PathLike[str]) -> None:
    for run in runs:
        refuse_input(output, run.paths, _files_of_the_job(run))


def refuse_input(output: str | os.PathLike[str], given: Iterable[Path], related: Iterable[Path] = ()) -> None:
    """Raise if `output` is, by any name or link, one of `given`, a file in one of them, or one of `related`.

    Only a view that ranktrace wrote earlier may be replaced, unless it was itself given.
    """
    given = list(given)
    with contextlib.suppress(OSError, ValueError):  # Writing will say what is wrong with such a path.
        target = Path(os.path.realpath(os.path.expanduser(output)))
        if run := next((folder for folder in target.parents[:2] if _would_read(folder, target)), None):
            raise RanktraceError(f"{output} belongs to the run in {run.name}: choose another file to write")
        if not target.is_file():
            return
        same = _same_file(target, given)
        if not same and not _is_earlier_view(target):
            same = _same_file(target, _files_in(given)) or _same_file(target, related)
        if same:
            what = "an input" if os.path.abspath(output) == os.path.abspath(same) else f"the input {same}"
            raise RanktraceError(f"{output} is {what}, and would be overwritten: choose another file to write")


def _would_read(folder: Path, target: Path) -> bool:
    """Even a new file of such a name would be taken for part of the run."""
    name = target.relative_to(folder).as_posix()
    is_reserved = any(fnmatchcase(name, pattern) for pattern in _READ_FROM_A_RUN) and target.suffix != ".html"
    return is_reserved and (folder / files.RUN_FILE).is_file() and (folder / files.TRACE_FOLDER).is_dir()


def _same_file(target: Path, paths: Iterable[Path]) -> Path | None:
    status = target.stat()
    for path in paths:
        with contextlib.suppress(OSError, ValueError):
            if os.path.samestat(status, path.stat()):
                return path
    return None


def _is_earlier_view(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        start = file.read(512)
        return start.startswith(_OPENINGS) or (start.lstrip().startswith(b"<") and any(m in start for m in _MARKS))
    return False


def _files_in(folders: Iterable[Path]) -> Iterator[Path]:
    """Links are followed, since a run's nodes or traces may be linked into it."""
    seen = set()
    for top in folders:
        for folder, inner, names in os.walk(top, followlinks=True):
            if (real := os.path.realpath(folder)) in seen:
                inner.clear()
            seen.add(real)
            yield from (Path(folder, name) for name in names)


def _files_of_the_job(run: Diagnosis) -> Iterator[Path]:
    """Its script, the files that its command names, and the user's files on its stacks."""
    for launch in run.recording.launches:
        yield from (Path(launch.cwd, word.rpartition("=")[2]) for word in (launch.script, *launch.command))
    stacks = [stack for source in run.sources for stack in source.stacks()]
    yield from map(Path, {frame.file for stack in stacks for frame in stack if frame.user})
