"""Catches the launcher's signals, and finds out whether the job has had them too.

The job is in the launcher's process group, so only a signal for the launcher alone has to be passed on. A signal does
not say whom else it was sent to. So a witness waits beside the job: what reaches the group (Ctrl-C) or the whole tree
(SLURM can do that) reaches the witness too.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)  # SLURM warns of a time limit with these.
# A program that calls `kit.run` keeps its own handlers for these.
_OTHERS = (signal.SIGQUIT, signal.SIGALRM, signal.SIGXCPU, signal.SIGCONT, signal.SIGURG)
_PASSED_SIGNALS = (*ENDING_SIGNALS, *_WARNINGS, *_OTHERS)
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)

# Asked with a signal's number, it answers whether that signal is waiting for it. Whoever signals a whole tree may get
# to it a moment after the launcher.
_WITNESS = """
import os, signal, time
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


class InheritedSignals(NamedTuple):
    """What the launcher was started with, as under nohup, and so what the job starts with."""

    ignored: frozenset[int]
    blocked: frozenset[int]

    @classmethod
    def of_this_thread(cls) -> InheritedSignals:
        ignored = {number for number in signal.valid_signals() if signal.getsignal(number) is signal.SIG_IGN}
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        return cls(frozenset(ignored.difference(_IGNORED_BY_PYTHON)), frozenset(blocked))

    def restore(self) -> None:
        for number in {signal.SIGINT, *self.ignored}:
            signal.signal(number, signal.SIG_IGN if number in self.ignored else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, self.blocked)


@contextlib.contextmanager
def signals_blocked() -> Iterator[None]:
    """A process that is started inside this block is safe from signals from its first moment."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Signals:
    """Signals are noted here and acted on by the watch loop, so that none can interrupt the reaping."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._pending: dict[int, int] = {}  # signals, and when they came
        self._previous: dict[int, Any] = {}
        self._witness: subprocess.Popen[bytes] | None = None
        self.inherited = InheritedSignals.of_this_thread()

    def __enter__(self) -> Signals:
        if threading.current_thread() is not threading.main_thread():
            return self
        for number in _PASSED_SIGNALS:
            handler = signal.getsignal(number)
            if handler is not None and not (number in _OTHERS and callable(handler)):
                self._previous[number] = signal.signal(number, self._catch)
        with contextlib.suppress(OSError), signals_blocked():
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

    def _is_ending(self, number: int) -> bool:
        return number in ENDING_SIGNALS and number not in self.inherited.ignored

    @property
    def has_ending(self) -> bool:
        return any(map(self._is_ending, list(self._pending)))

    def take(self) -> list[Caught]:
        caught = []
        for number in map(signal.Signals, list(self._pending)):
            to_group = self._was_witnessed(number)
            caught.append(Caught(number, self._pending.pop(number), to_group, self._is_ending(number)))
        return caught

    def _was_witnessed(self, number: int) -> bool:
        witness = self._witness
        if witness and witness.stdin and witness.stdout:
            with contextlib.suppress(OSError):
                witness.stdin.write(bytes([number]))
                return witness.stdout.read(1) == b"y"
        return False
