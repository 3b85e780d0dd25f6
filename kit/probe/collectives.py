"""Records each collective and follows it to its end, whichever way it was intercepted."""

from __future__ import annotations

import functools
import math
from datetime import timedelta
from types import FrameType
from typing import Any, NamedTuple

import torch

from . import device, layout, torch_internals
from .recorder import Call, Channel, Recorder

# No default of torch's is shorter, so a shorter timeout is one that the script chose, and may catch.
SHORT_TIMEOUT_S = 600
_BARRIERS = ("barrier", "monitored_barrier")
_WAITS_IN_CALL = ("monitored_barrier", "new_group")


class Request(NamedTuple):
    """What a collective asks of its group. `root` and `peer` are ranks within the group."""

    op: str
    tensors: list[Any]
    reduce: str = ""
    root: int | None = None
    peer: int | None = None
    tag: int = 0
    sends: tuple[int, ...] = ()
    receives: tuple[int, ...] = ()
    timed: bool = False


class Collectives:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.backends: dict[int, str] = {}
        self._first_stream: Any = None

    def register(self, name: str, ranks: tuple[int, ...], backend: str, timeout: timedelta | None) -> Channel:
        seconds = timeout.total_seconds() if timeout else SHORT_TIMEOUT_S
        # torch can give a destroyed group's name to a new one, which counts from the start again.
        earlier = self.recorder.interned["groups named", name] = (
            self.recorder.interned.get(("groups named", name), -1) + 1
        )
        unique = f"{name}/{earlier}" if earlier else name
        channel = self.recorder.channel(unique, ranks, backend, seconds if seconds < SHORT_TIMEOUT_S else None)
        self.recorder.interned["group", name] = channel
        self.backends[channel.id] = backend
        return channel

    def channel_of(self, group: Any) -> Channel | None:
        if channel := self.recorder.interned.get(("group", getattr(group, "group_name", None))):
            return channel
        name = torch_internals.group_name(group)
        if name is None:
            self.recorder.note_limit("collectives on a group that torch.distributed did not create were not recorded")
            return None
        channel = self.recorder.interned.get(("group", name))
        if channel is None:  # Split from another group, which takes no call that the probe sees.
            backend = str(torch.distributed.get_backend(group))
            channel = self.register(name, torch_internals.group_ranks(group), backend, None)
            channel.advance()
        return channel

    def begin(
        self, frame: FrameType | None, channel: Channel, request: Request, position: int | None = None
    ) -> Call | None:
        op, tensors, reduce, root, peer, tag, sends, receives, timed = request
        recorder = self.recorder
        on_gpu, dtype = False, None
        shapes: tuple = ()
        if tensors:
            on_gpu = tensors[0].is_cuda
            if op not in _BARRIERS:
                dtype = tensors[0].dtype
                shapes = (tensors[0].shape,) if len(tensors) == 1 else tuple([each.shape for each in tensors])
        identity = (channel.id, op, dtype, on_gpu, reduce, root, peer, tag, sends, receives)
        known = recorder.interned.get((identity, shapes))
        signature, elements, on_device = known or self._intern(channel, request, identity, shapes)
        if op in ("send", "recv"):
            # NCCL ignores tags.
            lane = (channel.id, op, peer, 0 if on_device else tag)
            channel = recorder.interned.setdefault(lane, Channel(channel.id, channel.ranks))
            position = None
        blocks = on_device or op in _WAITS_IN_CALL  # NCCL connects inside its first call.
        call = recorder.begin(
            frame,
            signature,
            channel.advance() if position is None else position,
            elements,
            layout.WAITING if blocks else layout.OUTSTANDING,
            timed,
        )
        if call:
            call.on_device, call.channel = on_device, channel
        return call

    def _intern(self, channel: Channel, request: Request, identity: tuple, shapes: tuple) -> tuple[int, int, bool]:
        """A new signature's id, its element count, and whether the op is queued on a device."""
        recorder, backend, on_gpu = self.recorder, self.backends[channel.id], identity[3]
        on_device = on_gpu and backend != "gloo" and "cuda:gloo" not in backend
        elements = sum(map(math.prod, shapes))
        if recorder.writer and recorder.writer.is_full("signature"):
            recorder.note_limit("too many distinct shapes: later new ones were recorded by their element count alone")
            identity, shapes, request = identity[:-2], (), request._replace(sends=(), receives=())
            if known := recorder.interned.get((identity, shapes)):
                return known[0], elements, on_device
        if on_gpu and "gpu" not in recorder.interned:
            device.watch_captures()
            recorder.interned["gpu"] = recorder.add(
                "facts", device=torch.cuda.get_device_name(request.tensors[0].device)
            )
        signature = recorder.add(
            "signature",
            op=request.op,
            group=channel.id,
            dtype=str(identity[2] or "").removeprefix("torch."),
            shapes=[list(shape) for shape in shapes[:64]],
            reduce=request.reduce,
            root=_global_rank(channel, request.root),
            peer=_global_rank(channel, request.peer),
            tag=0 if on_device else request.tag,
            sends=request.sends,
            receives=request.receives,
            on_device=on_device,
        )
        recorder.interned[identity, shapes] = known = (signature or 0, elements, on_device)
        return known

    def issued(self, call: Call, op: str, work: Any) -> None:
        """The op has returned. `work` is None if it was synchronous."""
        recorder = self.recorder
        if call.on_device and device.capturing():
            recorder.note_limit("collectives replayed from a CUDA graph were not recorded")
            recorder.finish(call)
        elif work is not None:
            call.work = work
            recorder.by_work[id(work)] = call
            if call.on_device:
                recorder.set_state(call, layout.OUTSTANDING)
                call.finished = lambda: device.ask(work.is_completed) or None
            elif op not in ("send", "recv"):  # Gloo completes these only inside wait().
                call.finished = functools.partial(_outcome, work)
        elif call.on_device:
            self._follow_on_stream(call)
        else:
            recorder.finish(call)

    def refused(self, call: Call, op: str, error: BaseException) -> None:
        """The op raised. Unless it is one that waits inside the call, it rejected its arguments and never began."""
        if call.on_device or op in _WAITS_IN_CALL:
            self.recorder.fail(call, error)
            return
        self.recorder.finish(call, layout.WITHDRAWN)
        if call.channel:
            call.channel.position -= 1

    def _follow_on_stream(self, call: Call) -> None:
        """The host runs on, but the stream now waits, and so does all that is put on it later."""
        stream = torch.cuda.current_stream()
        if self._first_stream is None:
            self._first_stream = stream
        elif stream != self._first_stream:
            self.recorder.add_once("facts", several_streams=True)
        self.recorder.by_work.pop(id(call.work), None)
        call.work, call.finished = None, device.marker()

    def watch_waits(self) -> None:
        recorder = self.recorder
        work_class = torch_internals.c10d().Work
        follow_on_stream = recorder.guarded(self._follow_on_stream)
        wait = work_class.wait

        @functools.wraps(wait)
        def traced_wait(work: Any, *args: Any, **kwargs: Any) -> Any:
            call = recorder.by_work.get(id(work))
            if call is None:
                return wait(work, *args, **kwargs)
            timeout = args[0] if args else kwargs.get("timeout")
            timed = type(timeout) is timedelta and 0 < timeout.total_seconds() < SHORT_TIMEOUT_S
            recorder.set_state(call, layout.WAITING, timed)
            try:
                result = wait(work, *args, **kwargs)
            except BaseException as error:
                recorder.fail(call, error)
                raise
            if call.on_device:
                follow_on_stream(call)
            else:
                recorder.finish(call)
            return result

        torch_internals.never_inline(traced_wait)
        work_class.wait = traced_wait


def _global_rank(channel: Channel, rank: int | None) -> int | None:
    # A rank out of range is for torch to reject.
    return channel.ranks[rank] if rank is not None and 0 <= rank < len(channel.ranks) else None


def _outcome(work: Any) -> bool | None:
    if not work.is_completed():
        return None
    # is_completed() is also true after a failure. The future knows which, and asking it never waits.
    try:
        future = work.get_future()
    except RuntimeError:
        return True
    try:
        if future.done():
            future.value()
    except RuntimeError:
        return False
    return True
