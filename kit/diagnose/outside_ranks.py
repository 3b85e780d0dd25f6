"""Failures of processes that were no rank: the script that spawned the ranks, or a child that had not joined yet."""

from __future__ import annotations

import re
from dataclasses import replace

from ..model.collective import Failure
from ..model.recording import Attempt, Recording
from .endings import deaths

_SPAWN_ERRORS = ("ProcessRaisedException", "ProcessExitedException")
_PROCESS_NUMBER = re.compile(r"process (\d+) terminated", re.IGNORECASE)


def outside_failures(recording: Recording) -> list[Failure]:
    """The likeliest cause first. One-process worlds count, such as a Trainer that tests after the ranks have left."""
    failures = list(recording.stray_failures)
    for attempt in recording.attempts:
        ends = (trace.exit.failure for trace in attempt.traces.values())
        failures += [replace(each, rank=None) for each in ends if each and each.fatal]
    # A launcher's own exception only reports its children's, and has no line of the user's in it.
    return sorted(failures, key=lambda each: (not has_users_line(each) and each.rank is None, each.time))


def has_users_line(failure: Failure) -> bool:
    return any(frame.user for frame in failure.stack)


def failed_before_joining(recording: Recording, attempt: Attempt) -> list[Failure]:
    """What ended the attempt from outside its traces. A failure has a rank where that can be told."""
    strays = recording.stray_failures
    if named := [each for each in strays if each.rank in attempt.missing]:
        return named
    # torch's spawn tells its children no rank. It ends them all when one fails, as any parent does on its way out.
    dead = deaths(attempt)
    if not dead or not all(each.was_killed and each.trace.exit.killed_at for each in dead):
        return []
    began = min(trace.process.started for trace in attempt.traces.values())
    killed_at = min(each.trace.exit.killed_at for each in dead)
    unnamed = [each for each in strays if each.rank is None]
    report = next((each for each in unnamed if each.kind in _SPAWN_ERRORS and each.time > began), None)
    if report and attempt.missing:  # A child that a signal ended has left no failure of its own.
        children = [each for each in unnamed if _is_spawned(each) and each.time < report.time]
        child = next((each for each in reversed(children) if each.message[:200] in report.message), None)
        return [replace(child, rank=_rank_of(report, attempt)) if child else report]
    return [each for each in unnamed if each.fatal and _is_the_script(each) and began < each.time < killed_at]


def _is_spawned(failure: Failure) -> bool:
    return any(frame.file.endswith("torch/multiprocessing/spawn.py") for frame in failure.stack[:1])


def _is_the_script(failure: Failure) -> bool:
    return any(frame.user and frame.function == "<module>" for frame in failure.stack)


def _rank_of(report: Failure, attempt: Attempt) -> int | None:
    """spawn numbers the processes of one node, so its number is the rank only on the node of rank 0."""
    if len(attempt.missing) == 1:
        return attempt.missing[0]
    found = _PROCESS_NUMBER.search(report.message)
    return int(found[1]) if found and 0 in attempt.traces and int(found[1]) in attempt.missing else None
