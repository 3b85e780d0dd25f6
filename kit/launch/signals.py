"""Catches the launcher's signals, and finds out whom they were meant for.

The launcher stands where the job's first process would have stood. A signal does not say whether it was sent to one
process, to its group (Ctrl-C) or to the whole tree (SLURM can do that). So a witness waits in the launcher's process
group, and the guardian in its tree: whichever of them got the signal too shows how far it would have reached.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)  # SLURM warns of a time limit with these.
# A program that calls `kit.run` keeps its own handlers for these.
_OTHERS = (signal.SIGQUIT, signal.SIGALRM, signal.SIGXCPU, signal.SIGCONT, signal.SIGURG)
PASSED_SIGNALS = (*ENDING_SIGNALS, *_WARNINGS, *_OTHERS)

# Asked with a signal's number, it answers whether that signal is waiting for it. Whoever signals a whole tree may get
# to it a moment after the launcher.
_WITNESS = """
import os, signal, time
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
while asked := os.read(0, 1):
    if asked[0] not in signal.sigpending():
        time.sleep(0.1)
    seen = asked[0] in signal.sigpending() and signal.sigwait([asked[0]])
    os.write(1, b"y" if seen else b"n")
"""


class Caught(NamedTuple):
    number: signal.Signals
    time: int
    to_group: bool
    is_ending: bool


class Signals:
    """Signals are noted here and acted on by the watch loop, so that none can interrupt the reaping."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._pending: dict[int, int] = {}  # signals, and when they came
        self._previous: dict[int, Any] = {}
        self._witness: subprocess.Popen[bytes] | None = None
        self.ignored: list[int] = []  # as under nohup: the job starts with these ignored too

    def __enter__(self) -> Signals:
        if threading.current_thread() is not threading.main_thread():
            return self
        for number in PASSED_SIGNALS:
            handler = signal.getsignal(number)
            if handler is None or (number in _OTHERS and callable(handler)):
                continue
            # A shell ignores SIGINT for anything that it starts in the background, whatever the user wants.
            if handler is signal.SIG_IGN and number != signal.SIGINT:
                self.ignored.append(number)
            self._previous[number] = signal.signal(number, self._catch)
        with contextlib.suppress(OSError):
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            self._witness = subprocess.Popen([sys.executable, "-IS", "-c", _WITNESS], cwd=os.sep, bufsize=0, **pipes)
        return self

    def __exit__(self, *_: object) -> None:
        if self._witness:
            with self._witness:
                self._witness.kill()
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _catch(self, number: int, _: object) -> None:
        self._pending.setdefault(number, time.time_ns())
        self._wake()

    def take(self) -> list[Caught]:
        caught = []
        for number in map(signal.Signals, list(self._pending)):
            is_ending = number in ENDING_SIGNALS and number not in self.ignored
            to_group = self._was_witnessed(number)
            caught.append(Caught(number, self._pending.pop(number), to_group, is_ending))
        return caught

    def _was_witnessed(self, number: int) -> bool:
        witness = self._witness
        if witness and witness.stdin and witness.stdout:
            with contextlib.suppress(OSError):
                witness.stdin.write(bytes([number]))
                return witness.stdout.read(1) == b"y"
        return False
