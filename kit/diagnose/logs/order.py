"""Which events came after the job had begun to end, and so are consequences."""

from __future__ import annotations

from collections.abc import Iterable

from ...model.job_log import GroupProgress, LogAttempt, LogEvent, Sign, TimedOut


class Earliest:
    """The first of some events. Lines give the order within a part of a file, and only timestamps across parts."""

    def __init__(self, events: Iterable[LogEvent]) -> None:
        self._lines: dict[int, int] = {}
        self._times: dict[int, int] = {}
        for event in events:
            self._lines[event.part] = min(self._lines.get(event.part, event.line.order), event.line.order)
            if event.line.is_stamped:
                self._times[event.part] = min(self._times.get(event.part, event.line.time), event.line.time)
        self._first_times = sorted((time, part) for part, time in self._times.items())[:2]

    def precedes(self, event: LogEvent) -> bool:
        if self._lines.get(event.part, event.line.order) < event.line.order:
            return True
        return any(time < event.line.time and part != event.part for time, part in self._first_times)


def stops(attempt: LogAttempt) -> list[LogEvent]:
    """The job was told to end."""
    return [*attempt.noted(Sign.CANCELLED, Sign.SIGNAL)]


def waits(attempt: LogAttempt) -> list[LogEvent]:
    """A rank had waited too long."""
    return [*attempt.all(TimedOut), *attempt.all(GroupProgress), *attempt.noted(Sign.JOINED, Sign.STUCK_WATCHDOG)]
