"""Recognises a collective that has been issued before, since a training loop issues little else.

Working out a record takes a dozen small steps, which the other ranks wait for. Checking that the arguments, the labels
and the stack are those of an earlier call takes one.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import TYPE_CHECKING, Any

from .. import stacks
from ..in_flight import OUTSTANDING, TIMED, WAITING, Call
from ..recorder import Recorder

if TYPE_CHECKING:
    from .collectives import Collectives

_MOST_KINDS, _MOST_STACKS = 4096, 16


class _Earlier:
    def __init__(self, steps: tuple[stacks.Step, ...], call: Call, known: tuple[int, int]) -> None:
        self.steps, self.request = steps, call.request
        self.site, self.issuer, self.communicator = call.site, call.issuer, call.communicator
        self.signature, self.elements = known
        self.is_awaited, self.is_on_device = call.is_awaited_next, call.device is not None


class Repeats:
    """`arguments` are everything about a call that its request and its communicator depend on."""

    def __init__(self, recorder: Recorder, collectives: Collectives) -> None:
        self._recorder, self._collectives = recorder, collectives
        self._in_flight, self._following = collectives.trace.in_flight, collectives.following
        self._earlier: dict[tuple, list[_Earlier]] = {}

    def begin(self, arguments: tuple, tensor: Any, caller: FrameType, first_time: Any, args: tuple) -> Call | None:
        """Record the call. `first_time(collectives, caller, args)` does so where nothing is known of it."""
        recorder = self._recorder
        thread, labels = recorder.local.state, recorder.labels
        if thread.computing is not None or not thread.python_thread:
            return first_time(self._collectives, caller, args)
        kind = (
            arguments,
            labels.current_hook() if labels.thread == thread.ident else "",
            thread.python_thread,
            thread.reducing,
            thread.shards_of,
            thread.meeting,
            thread.above_anchor,
            sys.exc_info()[0],
        )
        for earlier in self._earlier.get(kind, ()):
            frame: Any = caller
            for code, offset in earlier.steps:
                if frame is None or frame.f_lasti != offset or frame.f_code is not code:
                    break
                frame = frame.f_back
            else:
                if frame is thread.anchor:
                    break
        else:
            call = first_time(self._collectives, caller, args)
            if call:
                self._remember(kind, call, tensor, caller, thread.anchor)
            return call
        communicator, request = earlier.communicator, earlier.request
        if earlier.is_on_device:
            begin = self._collectives.begin_on_device
            return begin(caller, communicator, request, [tensor], earlier.site, earlier.issuer)
        position = communicator.positions[None]
        communicator.positions[None] = position + 1
        call = self._in_flight.begin(
            earlier.site,
            earlier.issuer,
            recorder.moment,
            earlier.signature,
            position,
            WAITING if earlier.is_awaited else OUTSTANDING,
            TIMED if request.timed or communicator.timed else 0,
            earlier.elements,
        )
        call.communicator, call.request = communicator, request
        if earlier.is_awaited:
            self._following.await_next(call)
        return call

    def _remember(self, kind: tuple, call: Call, tensor: Any, caller: FrameType, anchor: FrameType | None) -> None:
        if len(self._earlier) >= _MOST_KINDS:
            self._earlier.clear()
        steps = stacks.steps_from(caller)[: -len(stacks.outward(anchor)) or None]
        known = self._collectives.signature_of(call.communicator, call.request, [tensor], call.device is not None)
        self._earlier[kind] = [_Earlier(steps, call, known), *self._earlier.get(kind, ())][:_MOST_STACKS]
