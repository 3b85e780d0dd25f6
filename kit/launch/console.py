"""Shows a run in a terminal or a CI log: rank 0's output as it comes, and each rank's progress."""

from __future__ import annotations

import contextlib
import io
import shutil
import sys

from .progress import Activity, Progress

_MOST_RANKS = 8
_FIRST_LINE_AFTER_S = 2.0
_LONGEST_GAP_S = 60.0


class Console:
    """Rank 0's output and a verdict go to stdout, and everything else of ranktrace's own to stderr."""

    def __init__(self) -> None:
        self._redraws = sys.stderr.isatty()
        self._status_shown = False
        self._mid_line = False
        self._last_status = ""
        self._next_line = 0.0
        self._gap = _FIRST_LINE_AFTER_S
        self._stdout = sys.stdout if isinstance(sys.stdout, io.TextIOWrapper) else None
        self._errors = sys.stdout.errors
        if self._stdout:  # A rank may print anything.
            self._stdout.reconfigure(errors="backslashreplace")

    def __call__(self, progress: Progress) -> None:
        with contextlib.suppress(OSError):  # A closed terminal or pipe must not end the training.
            self._show(progress)

    def _show(self, progress: Progress) -> None:
        if progress.output or progress.messages or progress.verdict:
            self._erase_status()
        if progress.output:
            print(progress.output, end="", flush=True)
            self._mid_line = not progress.output.endswith("\n")
        for message in progress.messages:
            self._say(message)
        if progress.verdict:
            print(f"\n{progress.verdict}\n", flush=True)
            self._mid_line = False
        status = " | ".join(map(str, progress.ranks[:_MOST_RANKS]))
        if len(progress.ranks) > _MOST_RANKS:
            status += f" | and {len(progress.ranks) - _MOST_RANKS} more"
        if not status or all(rank.state == Activity.ENDED for rank in progress.ranks):
            return
        if self._redraws and not self._mid_line:
            width = shutil.get_terminal_size().columns - 1
            print(f"\r\x1b[K{f'ranktrace: {status}':.{width}}", end="", file=sys.stderr, flush=True)
            self._status_shown = True
        elif status != self._last_status and progress.elapsed >= self._next_line:
            self._say(status)
            self._last_status, self._next_line = status, progress.elapsed + self._gap
            self._gap = min(2 * self._gap, _LONGEST_GAP_S)

    def _say(self, text: str) -> None:
        print(f"\nranktrace: {text}" if self._mid_line else f"ranktrace: {text}", file=sys.stderr, flush=True)
        self._mid_line = False

    def _erase_status(self) -> None:
        if self._status_shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
            self._status_shown = False

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._erase_status()
            if self._mid_line:
                print(flush=True)
            if self._stdout:
                self._stdout.reconfigure(errors=self._errors)
