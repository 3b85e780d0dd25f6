"""How long a job is given once the user, or a scheduler, has told it to end."""

from __future__ import annotations

import math
import signal
import time

from ..format.launch import Outcome
from .identity import scheduler_job
from .record import LaunchRecord
from .signals import Caught

GRACE_S = 3.0
# A signal for every process, or for every node, can have killed ranks this long before it gets to the launcher.
SIGNAL_SPREAD_S = 0.5


class Interruption:
    def __init__(self, record: LaunchRecord, may_stop: bool) -> None:
        self._record, self._may_stop = record, may_stop
        self.signal: signal.Signals | None = None  # the first one
        self._deadline = math.inf

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() >= self._deadline

    def add(self, caught: Caught) -> None:
        """A scheduler may send SIGTERM more than once, so only Ctrl-C cuts the wait short."""
        number = caught.number
        if self.signal:
            if number is signal.SIGINT:
                self._deadline = 0.0
            return
        self.signal = number
        came_to_others_first = scheduler_job() or (caught.to_group and number is not signal.SIGINT)
        spread = SIGNAL_SPREAD_S if came_to_others_first and not self._record.launch.proof else 0.0
        self._record.mark_stopped(Outcome.INTERRUPTED, caught.time - int(spread * 1e9))
        if self._has_no_limit(number):
            self._record.say(f"{number.name}: waiting for the job to end by itself (Ctrl-C kills it)")
        else:
            self._deadline = time.monotonic() + GRACE_S

    def _has_no_limit(self, number: signal.Signals) -> bool:
        if scheduler_job():
            return True
        proof = self._record.launch.proof
        if proof and proof.outcome is Outcome.DEADLOCK:
            return False  # Ranks that are blocked for good can run no handler.
        return number is signal.SIGTERM or not self._may_stop
