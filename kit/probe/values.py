"""Records what each rank passed to `self.log` and what was reported back, for the audit."""

from __future__ import annotations

import math
import sys
import time
from collections import deque
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from . import device, layout, stacks, torch_internals
from .recorder import Recorder

Identity = tuple[str, str, int | None]  # hook, key, dataloader
Moment = tuple[int, ...]
_DROPPED = (
    "two hooks took turns to log in an epoch's first batch, where Lightning then forgets the earlier calls; "
    "the audit forgets them too, and the fixed backend keeps them"
)


class _Tally:
    """Running totals in float64. Each record carries them, so an epoch can be audited after the ring has wrapped."""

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
        self._tallies: dict[Identity, _Tally] = {}
        self._queue: deque[tuple[Callable[[], bool | None] | None, Any, Callable[..., None], tuple]] = deque()
        self.lines: dict[Identity, int | None] = {}  # the frame id of each key's latest self.log
        self.metrics: dict[int, Identity] = {}  # by id, the Metric objects logged for the epoch

    def start_run(self) -> None:
        self.flush()
        self._tallies, self.lines, self.metrics = {}, {}, {}

    def logged(
        self,
        identity: Identity,
        value: Any,
        batch_size: int,
        options: tuple[bool, bool, str, bool],
        group: Any,
        restart: bool = False,
    ) -> None:
        """`options` are on_step, on_epoch, reduce and synced. `restart` says that Lightning has just reset the key."""
        recorder = self._recorder
        if not (recorder.writer or recorder.open(0, 1, solo=True)):
            return
        metric = ""
        if isinstance(value, torch.nn.Module):
            if options[1]:
                self.metrics[id(value)] = identity
            metric, value = type(value).__name__, getattr(value, "_forward_cache", None)
        frame = stacks.users_frame(sys._getframe(3))
        dtype = getattr(value, "dtype", None)
        lookup = (identity, options, id(group), dtype, metric, frame and stacks.place_id(frame))
        known = recorder.interned.get(lookup)
        if known is None:
            fields = dict(zip(("on_step", "on_epoch", "reduce", "synced"), options, strict=True))
            fields |= {"dtype": str(dtype or "").removeprefix("torch."), "metric": metric}
            if isinstance(group, torch.distributed.ProcessGroup):
                fields["ranks"] = torch_internals.group_ranks(group)
            elif group is not None:  # torch's stand-in for a group that this rank is not in
                fields["synced"] = False
            known = self._intern(lookup, identity, frame, fields)
        if known:
            self.lines[identity] = known[1]
            self._when_ready(
                value, self._write_logged, (recorder.moment, known[0], identity, batch_size, options[2], restart)
            )

    def reported(self, identity: Identity, value: Any, kind: int, moment: Moment) -> None:
        if self._recorder.writer:
            known = self._recorder.interned.get(identity) or self._intern(identity, identity, None, {})
            if known:
                self._when_ready(value, self._write, (kind, moment, known[0]))

    def reset(self, identity: Identity, metric: Any, frame: FrameType) -> None:
        """The user's code at `frame` has reset a logged metric that held updates."""
        lookup = ("reset", identity, stacks.place_id(frame))
        fields = {"metric": type(metric).__name__}
        known = self._recorder.interned.get(lookup) or self._intern(lookup, identity, frame, fields)
        if known:
            self._when_ready(None, self._write, (layout.RESET, self._recorder.moment, known[0]))

    def _intern(
        self, lookup: Any, identity: Identity, frame: FrameType | None, fields: dict[str, Any]
    ) -> tuple[int, int | None] | None:
        recorder = self._recorder
        if not recorder.writer or recorder.writer.is_full("key"):
            recorder.note_limit("too many distinct keys: later new ones were not audited")
            return None
        line = recorder.frame_id(stacks.rows([frame])[0]) if frame else None
        hook, name, loader = identity
        key = recorder.add("key", name=name, hook=hook, loader=loader, line=line, **fields) or 0
        recorder.interned[lookup] = key, line
        return key, line

    def _when_ready(self, value: Any, write: Callable[..., None], args: tuple) -> None:
        """Reading a GPU value would wait for the device, so it is copied in the background and written later."""
        ready = None
        if isinstance(value, torch.Tensor):
            if value.numel() != 1:
                value = None
            elif getattr(value, "is_cpu", False):  # Far cheaper than making a torch.device, where torch has it.
                value = value.item()
            elif value.is_complex():
                value = None
            elif value.is_cuda and not device.capturing():
                device.watch_captures()
                source = value.device
                value = value.detach().to("cpu", non_blocking=True)
                ready = device.marker(source)
            else:
                value = value.item() if value.device.type == "cpu" else None
        with self._recorder.lock:
            if ready is None and not self._queue:
                write(_number(value), time.time_ns(), *args)
            else:
                self._queue.append((ready, value, write, (time.time_ns(), *args)))
                self.flush()

    def flush(self) -> None:
        with self._recorder.lock:
            while self._queue and (self._queue[0][0] is None or self._queue[0][0]()):
                _, value, write, args = self._queue.popleft()
                write(_number(value), *args)

    def _write_logged(
        self,
        value: float,
        now: int,
        moment: Moment,
        key: int,
        identity: Identity,
        rows: int,
        reduce: str,
        restart: bool,
    ) -> None:
        run, stage, _, _, epoch, step, _ = moment
        scope = (run, stage, epoch, step if stage > layout.TRAIN else 0)
        tally = self._tallies.get(identity)
        if restart and tally and tally.scope == scope:
            self._recorder.note_limit(_DROPPED)
        if restart or tally is None or tally.scope != scope:
            tally = self._tallies[identity] = _Tally(scope, reduce)
        # A batch size on the GPU cannot be read without waiting, so that key's epoch value goes unchecked.
        weight = math.nan if getattr(rows, "is_cuda", False) else float(rows)
        tally.add(value, weight, reduce)
        if writer := self._recorder.writer:
            totals = (tally.total, tally.weight, tally.magnitude)
            writer.values.append(layout.LOGGED, *moment, key, tally.count, now, value, weight, *totals)

    def _write(self, value: float, now: int, kind: int, moment: Moment, key: int) -> None:
        if writer := self._recorder.writer:
            writer.values.append(kind, *moment, key, 0, now, value, 0.0, 0.0, 0.0, 0.0)


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan
