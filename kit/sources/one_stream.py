"""Fills in the contexts for a source that does not record which stream a collective was on."""

from __future__ import annotations

import numpy as np

from ..format.entries import Context, ContextKind
from ..format.records import NO_CONTEXT, DeviceWait, State
from ..model.trace import Trace

_THE_STREAM = NO_CONTEXT - 1


def assume_one_stream(trace: Trace, is_sure: bool = True) -> None:
    """A device's collectives run in the order issued, and the host waits for them. Without `is_sure`, neither holds."""
    calls = trace.calls
    on_device = trace.on_device(np.arange(len(calls)))
    awaited = on_device & (calls["state"] == State.WAITING)
    trace.contexts[_THE_STREAM] = Context(ContextKind.STREAM)
    calls["waiter"][awaited] = _THE_STREAM
    calls["stream"] = np.where(on_device & is_sure, _THE_STREAM, NO_CONTEXT)
    if is_sure and awaited.any():
        trace.heartbeat.device_wait = DeviceWait.STREAM
