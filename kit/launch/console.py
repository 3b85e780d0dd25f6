"""Shows a run in a terminal or a CI log: rank 0's output as it comes, and each rank's progress."""

from __future__ import annotations

import contextlib
import shutil
import sys

from .progress import Progress

_MOST_RANKS = 8
_FIRST_LINE_AFTER_S = 2.0
_LONGEST_GAP_S = 60.0


class Console:
    """Rank 0's output goes to stdout, and everything of ranktrace's own to stderr."""

    def __init__(self) -> None:
        self._redraws = sys.stderr.isatty()
        self._status_shown = False
        self._mid_line = False
        self._last_status = ""
        self._next_line = 0.0
        self._gap = _FIRST_LINE_AFTER_S

    def __call__(self, progress: Progress) -> None:
        with contextlib.suppress(OSError):  # A closed terminal or pipe must not end the training.
            self._show(progress)

    def _show(self, progress: Progress) -> None:
        if progress.output or progress.messages:
            self._erase_status()
        if progress.output:
            encoding = sys.stdout.encoding or "utf-8"
            print(progress.output.encode(encoding, "replace").decode(encoding), end="", flush=True)
            self._mid_line = not progress.output.endswith("\n")
        for message in progress.messages:
            self._say(message)
        ranks = [str(rank) for rank in progress.ranks[:_MOST_RANKS]]
        status = " | ".join(
            ranks + [f"and {len(progress.ranks) - len(ranks)} more"] * (len(progress.ranks) > len(ranks))
        )
        if not status or all(rank.state == "ended" for rank in progress.ranks):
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
        print("\n" * self._mid_line + f"ranktrace: {text}", file=sys.stderr, flush=True)
        self._mid_line = False

    def _erase_status(self) -> None:
        if self._status_shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
            self._status_shown = False

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._erase_status()
            print("\n" * self._mid_line, end="", flush=True)
