"""Listens to the fixed backend, so that its waits are in the trace and its values are audited like stock's."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from . import layout
from .failures import Failures
from .loops import Loops
from .recorder import Call, Recorder
from .values import Values


class BackendObserver:
    """Implements `kit.backend.observer.Observer`."""

    def __init__(self, recorder: Recorder, loops: Loops, values: Values, failures: Failures) -> None:
        self._recorder, self._loops, self._values, self._failures = recorder, loops, values, failures
        self._waits: list[tuple[Call | None, str]] = []
        for name in ("meeting_began", "read_began", "wait_ended", "leaving", "logged", "reported"):
            method: Callable[..., None] = getattr(self, name)
            setattr(self, name, recorder.guarded(method))

    def meeting_began(self, point: str, ranks: tuple[int, ...]) -> None:
        self._begin("meeting", point, tuple(ranks))

    def read_began(self, keys: tuple[str, ...], ranks: tuple[int, ...]) -> None:
        self._begin("read", "reading " + ", ".join(keys[:3]), tuple(ranks))

    def _begin(self, op: str, point: str, ranks: tuple[int, ...]) -> None:
        recorder = self._recorder
        outer, recorder.meeting = recorder.meeting, point or op
        call = None
        if recorder.writer and ranks:
            if (op, ranks) not in recorder.interned:
                channel = recorder.channel(f"SafeLogging {op}s", ranks, "SafeLogging")
                recorder.interned[op, ranks] = channel, recorder.add("signature", op=op, group=channel.id)
            channel, signature = recorder.interned[op, ranks]
            call = recorder.begin(sys._getframe(3), signature, channel.advance(), 0, layout.WAITING)
        self._waits.append((call, outer))

    def wait_ended(self, succeeded: bool) -> None:
        call, self._recorder.meeting = self._waits.pop()
        if call and succeeded:
            self._recorder.finish(call)
        elif call:
            self._recorder.fail(call)

    def leaving(self, error: BaseException) -> None:
        self._failures.note_unwinding(error)

    def logged(
        self,
        hook: str,
        key: str,
        dataloader: int | None,
        value: Any,
        batch_size: int,
        on_step: bool,
        on_epoch: bool,
        reduce: str,
        synced: bool,
        group: Any,
    ) -> None:
        self._values.logged((hook, key, dataloader), value, batch_size, (on_step, on_epoch, reduce, synced), group)

    def reported(self, hook: str, key: str, dataloader: int | None, value: Any, batch: int | None) -> None:
        kind = layout.REPORTED_EPOCH if batch is None else layout.REPORTED_STEP
        self._values.reported((hook, key, dataloader), value, kind, self._loops.moment_of(hook, batch))
