"""Intercepts collectives at torch.distributed's Python methods, for a torch whose dispatcher has no c10d ops."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from . import torch_internals
from .collectives import Collectives, Request
from .patching import Function, wrap
from .recorder import Call, Channel

LIMIT = (
    "this torch lets only Python's collectives be traced: those that DDP issues from C++ (gradients, buffers) "
    "appear only where a rank was blocked in one, and without their op or shape"
)
_MOST_UNSEEN = 256
# For each method of a group: its name in a trace, and the argument whose size must be the same on all ranks.
_METHODS = {
    "allreduce": ("all_reduce", 0),
    "allreduce_coalesced": ("all_reduce", 0),
    "allgather": ("all_gather", 0),
    "_allgather_base": ("all_gather", 0),
    "reduce_scatter": ("reduce_scatter", 1),
    "_reduce_scatter_base": ("reduce_scatter", 1),
    "alltoall": ("all_to_all", 1),
    "alltoall_base": ("all_to_all", 1),
    "broadcast": ("broadcast", 0),
    "reduce": ("reduce", 0),
    "gather": ("gather", 1),
    "scatter": ("scatter", 0),
    "barrier": ("barrier", 0),
    "monitored_barrier": ("monitored_barrier", 0),
    "send": ("send", 0),
    "recv": ("recv", 0),
    "recv_anysource": ("recv", 0),
}


class PythonCalls:
    """Positions come from each group's own counter, so they stay right across the collectives that go unseen."""

    def __init__(self, collectives: Collectives) -> None:
        self._collectives = collectives
        self._recorder = collectives.recorder
        for method, (op, sized) in _METHODS.items():
            wrap(torch_internals.c10d().ProcessGroup, method)(self._tracer(op, sized))

    def _next_position(self, group: Any, channel: Channel) -> int:
        number = torch_internals.sequence_number(group)
        return number - self._recorder.interned.setdefault(("first", channel.id), number) + 1

    def created(self, group: Any) -> None:
        if torch_internals.group_name(group) is not None and (channel := self._collectives.channel_of(group)):
            self._next_position(group, channel)

    def _tracer(self, op: str, sized: int) -> Callable[..., Any]:
        recorder, collectives = self._recorder, self._collectives
        issued = recorder.guarded(collectives.issued)

        @recorder.guarded
        def begin(group: Any, args: tuple) -> Call | None:
            channel = None if recorder.meeting else collectives.channel_of(group)
            if not channel:
                return None
            request = Request(
                op,
                torch_internals.tensors_in(args[sized] if len(args) > sized else None),
                timed=op == "monitored_barrier",
            )
            if op in ("send", "recv"):
                request = request._replace(peer=args[1] if len(args) == 3 else None, tag=args[-1])
                return collectives.begin(sys._getframe(), channel, request)
            request = request._replace(root=getattr(args[-1], "rootRank", None) if args else None)
            position = self._next_position(group, channel)
            channel.position = position + 1
            return collectives.begin(sys._getframe(), channel, request, position)

        def around(method: Function, group: Any, *args: Any, **kwargs: Any) -> Any:
            call = begin(group, args) if recorder.writer else None
            if call is None:
                return method(group, *args, **kwargs)
            try:
                work = method(group, *args, **kwargs)
            except BaseException as error:
                collectives.refused(call, op, error)
                raise
            issued(call, op, work)
            return work

        return around

    def infer_wait(self, frame: FrameType) -> list[Call]:
        """The main thread is at rest in C++. If a group has been given more than was seen, it waits for those."""
        for group in torch_internals.known_groups():
            if channel := self._collectives.channel_of(group):
                unseen = range(channel.position, self._next_position(group, channel))[-_MOST_UNSEEN:]
                calls = [self._collectives.begin(frame, channel, Request("unseen", []), each) for each in unseen]
                if calls:
                    return list(filter(None, calls))
        return []
