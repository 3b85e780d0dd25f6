"""Records what each rank passed to `self.log` and what was reported back, for the audit."""

from __future__ import annotations

import math
import sys
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from types import FrameType
from typing import Any, NamedTuple

import torch

from ...format.entries import KeyEntry
from ...format.moment import Moment, Stage
from ...format.records import ValueKind
from .. import stacks
from ..capture import device, torch_internals
from ..in_flight import Question
from ..recorder import OpenTrace, Recorder

_LOGGED, _TRAIN = int(ValueKind.LOGGED), int(Stage.TRAIN)
_DROPPED = (
    "two hooks took turns to log in an epoch's first batch, where Lightning then forgets the earlier calls; "
    "the audit forgets them too, and the fixed backend keeps them"
)


class KeyIdentity(NamedTuple):
    hook: str
    name: str
    loader: int | None


class LogOptions(NamedTuple):
    on_step: bool
    on_epoch: bool
    reduce: str
    synced: bool


class _RunningTotals:
    """A key's epoch totals, in float64. Each record carries them, so a wrapped ring can still be audited."""

    __slots__ = ("count", "magnitude", "scope", "total", "weight")

    def __init__(self, scope: tuple[int, ...], reduce: str) -> None:
        self.scope, self.count, self.weight, self.magnitude = scope, 0, 0.0, 0.0
        self.total = {"min": math.inf, "max": -math.inf}.get(reduce, 0.0)

    def add(self, value: float, weight: float, reduce: str) -> None:
        self.count += 1
        self.weight += weight
        if reduce in ("min", "max"):
            self.total = value if value != value else (min if reduce == "min" else max)(self.total, value)
            return
        term = value * weight if reduce == "mean" else value
        self.total += term
        self.magnitude += abs(term)


class Values:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.is_stock = True  # Lightning's own logging is in use, not the fixed backend
        self._totals: dict[KeyIdentity, _RunningTotals] = {}
        self.lines: dict[KeyIdentity, int | None] = {}  # the frame id of each key's latest self.log
        self.metrics: dict[int, KeyIdentity] = {}  # by id, the Metric objects logged for the epoch
        self._start_trace(None)
        recorder.on_open.append(self._start_trace)

    def _start_trace(self, trace: OpenTrace | None) -> None:
        self._keys: dict[Any, tuple[int, int | None]] = {}
        self._queue: deque[tuple[Question | None, Any, Callable[..., None], tuple]] = deque()
        self.lines = {}

    def start_run(self) -> None:
        self.flush()
        self._totals, self.lines, self.metrics = {}, {}, {}

    def logged(
        self, identity: KeyIdentity, value: Any, batch_size: int, options: LogOptions, group: Any, restart: bool = False
    ) -> None:
        """`restart` says that Lightning has just reset the key."""
        recorder = self._recorder
        trace = recorder.trace or recorder.open(0, 1, solo=True)
        if not trace:
            return
        metric = ""
        if type(value) is not torch.Tensor and isinstance(value, torch.nn.Module):
            if options.on_epoch:
                self.metrics[id(value)] = identity
            metric, value = type(value).__name__, getattr(value, "_forward_cache", None)
        frame = stacks.users_frame(sys._getframe())
        dtype = getattr(value, "dtype", None)
        lookup = (identity, options, id(group), dtype, metric, frame and stacks.place_id(frame))
        known = self._keys.get(lookup)
        if known is None:
            entry = _entry(identity, dtype=str(dtype or "").removeprefix("torch."), metric=metric, **options._asdict())
            if isinstance(group, torch.distributed.ProcessGroup):
                entry = replace(entry, ranks=torch_internals.group_ranks(group))
            elif group is not None:  # torch's stand-in for a group that this rank is not in
                entry = replace(entry, synced=False)
            known = self._intern(trace, lookup, entry, frame)
        if known:
            self.lines[identity] = known[1]
            details = (recorder.moment, known[0], identity, batch_size, options.reduce, restart)
            self._when_ready(trace, value, self._write_logged, details)

    def reported(self, identity: KeyIdentity, value: Any, kind: int, moment: Moment) -> None:
        if trace := self._recorder.trace:
            known = self._keys.get(identity) or self._intern(trace, identity, _entry(identity), None)
            if known:
                self._when_ready(trace, value, self._write, (kind, moment, known[0]))

    def reset(self, identity: KeyIdentity, metric: Any, frame: FrameType) -> None:
        """The user's code at `frame` has reset a logged metric that held updates."""
        if trace := self._recorder.trace:
            lookup, entry = ("reset", identity, stacks.place_id(frame)), _entry(identity, metric=type(metric).__name__)
            if known := self._keys.get(lookup) or self._intern(trace, lookup, entry, frame):
                self._when_ready(trace, None, self._write, (ValueKind.RESET, self._recorder.moment, known[0]))

    def _intern(
        self, trace: OpenTrace, lookup: Any, entry: KeyEntry, frame: FrameType | None
    ) -> tuple[int, int | None] | None:
        if trace.table.is_full(KeyEntry):
            trace.table.note_limit("too many distinct keys: later new ones were not audited")
            return None
        line = trace.table.frame_id(stacks.stack_of([frame])[0]) if frame else None
        known = self._keys[lookup] = trace.table.add(replace(entry, line=line)), line
        return known

    def _when_ready(self, trace: OpenTrace, value: Any, write: Callable[..., None], details: tuple) -> None:
        ready = None
        if isinstance(value, torch.Tensor):
            if value.numel() != 1:
                value = None
            elif getattr(value, "is_cpu", False):  # Far cheaper than making a torch.device, where torch has it.
                value = value.item()
            else:
                value, ready = _fetch(value)
        with trace.lock:
            if ready is None and not self._queue:
                write(trace, _number(value), time.time_ns(), *details)
            else:
                self._queue.append((ready, value, write, (time.time_ns(), *details)))
                self.flush()

    def flush(self) -> None:
        if self._queue and (trace := self._recorder.trace):
            with trace.lock:
                while self._queue and (self._queue[0][0] is None or self._queue[0][0]()):
                    _, value, write, details = self._queue.popleft()
                    write(trace, _number(value), *details)

    def _write_logged(
        self,
        trace: OpenTrace,
        value: float,
        now: int,
        moment: Moment,
        key: int,
        identity: KeyIdentity,
        rows: int,
        reduce: str,
        restart: bool,
    ) -> None:
        run, stage, _, _, epoch, step, _ = moment
        scope = (run, stage, epoch, step if stage > _TRAIN else 0)
        totals = self._totals.get(identity)
        if restart and totals and totals.scope == scope:
            trace.table.note_limit(_DROPPED)
        if restart or totals is None or totals.scope != scope:
            totals = self._totals[identity] = _RunningTotals(scope, reduce)
        # A batch size on the GPU cannot be read without waiting, so that key's epoch value goes unchecked.
        weight = math.nan if getattr(rows, "is_cuda", False) else float(rows)
        totals.add(value, weight, reduce)
        trace.writer.values.append(
            _LOGGED, *moment, key, totals.count, now, value, weight, totals.total, totals.weight, totals.magnitude
        )

    def _write(self, trace: OpenTrace, value: float, now: int, kind: int, moment: Moment, key: int) -> None:
        trace.writer.values.append(kind, *moment, key, 0, now, value, 0.0, 0.0, 0.0, 0.0)


def _entry(identity: KeyIdentity, **fields: Any) -> KeyEntry:
    return KeyEntry(identity.name, identity.hook, identity.loader, **fields)


def _fetch(value: Any) -> tuple[Any, Question | None]:
    """Reading a GPU value would wait for the device, so it is copied in the background, to be read when ready."""
    if value.device.type == "cpu":
        return value.item(), None
    if value.is_complex() or not value.is_cuda or device.capturing():
        return None, None
    device.watch_captures()
    try:
        copy = value.detach().to("cpu", non_blocking=True)
    except RuntimeError as error:
        device.note_fault(error)
        return None, None
    return copy, device.marker(torch.cuda.current_stream(value.device))


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan
