"""Tells in which order several pipes were written to, so that ranks that print in turn are passed on in turn.

Linux can queue a real-time signal for each write to a pipe, and a channel keeps its writes apart. This process has all
signals blocked, so the queue is only ever read here.
"""

from __future__ import annotations

import fcntl
import os
import signal
from collections.abc import Iterator

# A write's signal comes just after its bytes, and the writer may lose the processor in between.
_LATE_S = 0.02
_MOST_AT_ONCE = 4096


class WriteOrder:
    def __init__(self, stream: int) -> None:
        self._signal = signal.SIGRTMIN + stream

    def watch(self, pipe: int) -> None:
        fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(pipe, fcntl.F_SETSIG, self._signal)
        fcntl.fcntl(pipe, fcntl.F_SETFL, fcntl.fcntl(pipe, fcntl.F_GETFL) | os.O_ASYNC)

    def take(self, expects_one: bool) -> Iterator[int]:
        """The pipe of each write, oldest first."""
        for count in range(_MOST_AT_ONCE):
            if not (queued := signal.sigtimedwait([self._signal], _LATE_S if expects_one and not count else 0)):
                return
            yield queued.si_status  # Python has no si_fd, which lies in the same place.
