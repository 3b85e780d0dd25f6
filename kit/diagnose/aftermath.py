"""Takes out of the evidence what befell the ranks once a collective had failed, as on a timeout.

Launchers then end the other ranks, and signal handlers and clean-up code issue collectives of their own. Left in,
these make a rank that was only slow look like one that left, or that was out of step.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ..trace import layout, purposes
from ..trace.model import Attempt, Site, Trace
from .deaths import KILLED_STATUSES, Death, deaths, is_exception
from .waits import failed_for_good


def without_aftermath(attempt: Attempt) -> Attempt:
    """Traces only lose their ends, so their indices still hold."""
    dead = [death for death in deaths(attempt) if death.own or not death.was_killed]
    first = min(dead, key=lambda death: death.time, default=None)
    if first is None or first.own:
        return attempt
    return Attempt({rank: _before_aftermath(trace, first) for rank, trace in attempt.traces.items()})


def _before_aftermath(trace: Trace, first: Death) -> Trace:
    cut = _first_reaction(trace, first)
    if trace.killed_at > first.time:
        cut = min(cut, trace.killed_at)
    later = np.flatnonzero(trace.calls["start"] >= cut)
    earlier = replace(trace, calls=trace.calls[: later[0]]) if len(later) else trace
    if trace is first.trace or not _was_running(earlier, cut):
        return earlier
    if not (len(later) or _lived_past(trace, cut) or trace.exit_status in KILLED_STATUSES):
        return earlier  # It ended by itself, and any signal came too late.
    whereabouts, (count, stack) = trace.whereabouts or Site(), trace.last_rest
    if len(later):
        whereabouts = Site(stack if count == earlier.recorded else (), trace.collective(later[0]).site.hook)
    return replace(
        earlier,
        failure=None,
        exit_status=None,
        exit_time=0,
        flags=0,
        left_at=None,
        destroyed={group: time for group, time in trace.destroyed.items() if time < cut},
        whereabouts=whereabouts,
    )


def _first_reaction(trace: Trace, first: Death) -> float:
    """When the rank first issued something in answer to the failure, or that could only have worked before it."""
    calls = trace.calls
    # An abort has no time of its own, only one by which it had been noticed.
    failed_by = first.time if is_exception(first.failure) else first.trace.exit_time or math.inf
    on_signal = np.array([site.purpose == purposes.SIGNAL for site in trace.sites], bool)[calls["site"]]
    reads = np.array([signature.op == "read" for signature in trace.signatures], bool)[calls["signature"]]
    reactions = (on_signal | reads) & (calls["start"] > failed_by)
    if len(failed := calls["end"][failed_for_good(trace)]) and trace.failure and trace.failure.from_peer:
        cleans_up = np.array([site.handling is not None for site in trace.sites], bool)[calls["site"]]
        reactions |= cleans_up & (calls["start"] > failed.min())
    return int(calls["start"][reactions][0]) if reactions.any() else math.inf


def _was_running(trace: Trace, time: float) -> bool:
    """Whether the rank was outside any collective at that time, and had not begun to leave."""
    raised = trace.failure and trace.failure.time < time
    waiting = layout.WAITING in trace.calls["state"] or layout.FAILED in trace.calls["state"][-1:]
    return not (raised or waiting or (trace.flags & layout.EXITING and trace.pulse < time))


def _lived_past(trace: Trace, time: float) -> bool:
    return max(trace.pulse, trace.failure.time if trace.failure else 0, *trace.destroyed.values()) > time
