"""Follows a launched collective to its end, and records who waits for it: a host thread or a device stream."""

from __future__ import annotations

import functools
import threading
import weakref
from datetime import timedelta
from typing import Any

import torch

from ...format import clock
from ...format.entries import Context, ContextKind
from ...format.records import CallFlag
from .. import inert
from ..blame import blame_peer
from ..in_flight import FAILED, TIMED, WAITING, Call, Question
from ..recorder import OpenTrace, Recorder
from ..sites import is_in_autograd
from . import device, torch_internals
from .communicators import SHORT_TIMEOUT_S
from .origins import Origin, Origins

MESSAGES = ("send", "recv")
IN_CALL, DEVICE_IDLE = int(CallFlag.IN_CALL), int(CallFlag.DEVICE_IDLE)
# The script has the Work of a send or a receive long before this, and most calls into NCCL have returned.
_SETTLED_AFTER_S = 0.05
# NCCL takes longer than this to give up on an operation.
_SUSPECT_AFTER_S = 0.02


class _Issuing(threading.local):
    """What a thread has begun to issue."""

    awaited: Call | None = None  # torch waits for it next, so its Work need not be looked at
    message: Call | None = None  # its latest on the host
    batch: list[Call] | None = None
    batch_depth = 0


class Following:
    def __init__(self, recorder: Recorder, trace: OpenTrace, origins: Origins) -> None:
        self._recorder, self._trace, self._in_flight, self._origins = recorder, trace, trace.in_flight, origins
        self._issuing = _Issuing()
        self._streams: dict[tuple[int, int], int] = {}
        self._gradients: list[Call] = []  # of tensors on a GPU
        self._by_result: weakref.WeakValueDictionary[int, Call] = weakref.WeakValueDictionary()
        self._waits_block_host = torch_internals.waits_block_host()
        self._launches_block = torch_internals.launches_block()
        self.await_gradients = recorder.guarded(self._await_gradients)

    def stream_id(self, stream: Any) -> int:
        identity = stream.device.index, stream.cuda_stream
        if identity not in self._streams:
            kind = "default stream" if not stream.cuda_stream else f"stream {len(self._streams)}"
            self._streams[identity] = self._trace.table.add(Context(ContextKind.STREAM, f"{stream.device} {kind}"))
        return self._streams[identity]

    def knows_stream(self, stream: Any) -> bool:
        return (stream.device.index, stream.cuda_stream) in self._streams

    def await_next(self, call: Call) -> None:
        issuing = self._issuing
        if issuing.awaited:  # A signal's handler came between the call and its wait.
            self._in_flight.finish(issuing.awaited)
        issuing.awaited, call.is_awaited_next = call, True

    def forget_awaited(self) -> None:
        self._issuing.awaited = None

    def follow_inside_call(self, call: Call, stream: Any) -> None:
        """NCCL connects inside a call that first uses an algorithm or a peer, and no caller can tell which will.

        A host that stays in one although its stream has nothing to do is not waiting for room in the launch queue.
        """
        call.flags &= ~IN_CALL  # The record loses it with its next change.
        settled_at = clock.monotonic() + _SETTLED_AFTER_S

        def look() -> None:
            is_inside = call.waiting_threads and clock.monotonic() > settled_at
            if is_inside and (self._launches_block or device.ask(call.device, stream.query)):
                self._in_flight.wait(call, call.waiter, call.waiting_threads, IN_CALL | DEVICE_IDLE)

        self._in_flight.follow(call, "inside a call", look)

    def launched(self, call: Call, op: str, synchronous: bool, work: Any, result: Any, on_gpu: bool) -> None:
        in_flight, issuing = self._in_flight, self._issuing
        if issuing.message:
            in_flight.hold_weakly(issuing.message)
            issuing.message = None
        if call.device is None:
            if not torch_internals.is_native(work):
                if work is not None:
                    self._trace.table.note_unseen("the probe does not follow a Work that is written in Python")
                in_flight.finish(call)
                return
            in_flight.hold(call, work)
            if op in MESSAGES:  # Gloo completes these only inside wait().
                issuing.message = call
                self._hold_weakly_soon(call)
            else:
                in_flight.follow(call, call.communicator, functools.partial(_outcome, work))
        elif device.capturing():
            self._trace.table.note_unseen("collectives replayed from a CUDA graph were not recorded")
            in_flight.finish(call)
            return
        elif issuing.batch is not None:
            in_flight.stop_waiting(call)
            issuing.batch.append(call)
            return
        elif not self._launched_on_device(call, op == "barrier", synchronous, work):
            return
        self._expect_wait(call, self._origins.of(call.site, op), result, on_gpu)

    def _hold_weakly_soon(self, call: Call) -> None:
        """The Work keeps its tensor, and the thread's next collective may be a long way off."""
        settled_at = clock.monotonic() + _SETTLED_AFTER_S

        def loosen() -> None:
            if clock.monotonic() > settled_at:
                self._in_flight.hold_weakly(call)

        self._in_flight.follow(call, "messages", loosen)

    def _launched_on_device(self, call: Call, is_barrier: bool, synchronous: bool, work: Any) -> bool:
        """Returns whether a wait for it may still come."""
        call.blocks_host = is_barrier
        call.ends_in_wait = is_barrier and synchronous
        if synchronous and not is_barrier:
            self._follow_on_stream(call)
            return False
        if work is None:  # A barrier has blocked the host until now. Anything else is in a batch that C++ has opened.
            self._in_flight.finish(call)
            return False
        if not call.ends_in_wait:
            self._in_flight.stop_waiting(call)
        self._in_flight.hold(call, work)
        self._follow_on_device(call, call.communicator, functools.partial(device.ask, call.device, work.is_completed))
        return True

    def _expect_wait(self, call: Call, origin: Origin, result: Any, on_gpu: bool) -> None:
        """On the host, the heartbeat sees a wait in C++. A stream's wait leaves no sign, so it is known beforehand."""
        is_gradient = origin is Origin.GRADIENTS or origin is Origin.INNER_GRADIENTS
        if is_gradient:
            self._trace.gradient_collectives += 1
        if origin is Origin.FUNCTIONAL:
            for tensor in torch_internals.tensors_in(result):
                self._by_result[torch_internals.storage_id(tensor)] = call
        elif origin is Origin.NATIVE and call.device is not None:
            self._in_flight.wait(call, self.stream_id(torch.cuda.current_stream(call.device)))
        elif is_gradient and on_gpu:
            self._gradients.append(call)
            if origin is Origin.GRADIENTS and is_in_autograd():
                torch_internals.at_end_of_backward(self.await_gradients)
        elif origin is not Origin.PYTHON:
            call.awaited_natively = True

    @property
    def has_gradients(self) -> bool:
        return bool(self._gradients)

    def _await_gradients(self) -> None:
        """A backward pass is over, so DDP waits for the gradients' collectives."""
        issuer, _ = self._trace.sites.issuer(self._recorder.local.state)
        with self._trace.lock:
            own = [call for call in self._gradients if call.issuer.context == issuer.context]
            self._gradients = [call for call in self._gradients if call.issuer.context != issuer.context]
            for call in own:
                if call.device is None:
                    self._in_flight.wait(call, *issuer)
                elif call.state != WAITING:
                    self._in_flight.wait(call, self.stream_id(torch.cuda.current_stream(call.device)))

    def open_batch(self) -> list[Call] | None:
        return self._issuing.batch

    def begin_batch(self) -> None:
        issuing = self._issuing
        issuing.batch_depth += 1
        if issuing.batch is None:
            issuing.batch = []

    def launch_batch(self) -> None:
        """The call that ends a batch is about to be made. NCCL connects and launches in that of the outermost."""
        issuing = self._issuing
        if issuing.batch and issuing.batch_depth == 1:
            first, *others = issuing.batch
            self._in_flight.join(first, others)
            issuing.batch = [first]
            self._in_flight.wait(first, *first.issuer, IN_CALL)
            self.follow_inside_call(first, torch.cuda.current_stream(first.device))

    def end_batch(self, work: Any, error: BaseException | None = None) -> None:
        """NCCL launches nothing until the outermost batch ends. It gives a synchronous one no Work."""
        issuing = self._issuing
        issuing.batch_depth = max(issuing.batch_depth - 1, 0)
        if issuing.batch_depth:
            return
        calls, issuing.batch = issuing.batch, None
        if not calls:
            return
        first = calls[0]
        if error is not None:
            self.wait_failed(first, error)
        else:
            self._launched_on_device(first, False, work is None, work)

    def begin_wait(self, work: Any, timeout: Any) -> Call | None:
        """Work.wait is about to be called."""
        issuing = self._issuing
        if call := issuing.awaited:
            issuing.awaited = None
            return call
        if call := self._in_flight.by_work.get(id(work)):
            self._begin_wait(call, timedelta.total_seconds(timeout) if inert.is_a(timeout, timedelta) else 0)
        return call

    def begin_tensor_waits(self, tensors: list[Any]) -> list[Call]:
        """A functional collective's result is about to be waited for."""
        found = [self._by_result.pop(torch_internals.storage_id(tensor), None) for tensor in tensors]
        calls = [call for call in found if call and call.index in self._in_flight.open]
        for call in calls:
            self._begin_wait(call, 0)
        return calls

    def _begin_wait(self, call: Call, timeout_s: float) -> None:
        if call.device is None or call.blocks_host or timeout_s or self._waits_block_host:
            issuer, _ = self._trace.sites.issuer(self._recorder.local.state)
            self._in_flight.wait(call, *issuer, TIMED if 0 < timeout_s < SHORT_TIMEOUT_S else 0)

    def end_wait(self, call: Call) -> None:
        if call.is_awaited_next:
            self._in_flight.finish_awaited(call)
        elif call.device is None or call.ends_in_wait:
            self._in_flight.finish(call)
        elif not device.capturing():
            self._follow_on_stream(call)

    def wait_failed(self, call: Call, error: BaseException) -> None:
        blame_peer(error)
        self._in_flight.finish(call, FAILED)

    def _follow_on_stream(self, call: Call) -> None:
        """The host runs on, but the stream now waits, and so does all that is put on it later."""
        stream = torch.cuda.current_stream(call.device)
        waiter = self.stream_id(stream)
        self._in_flight.wait(call, waiter)
        self._follow_on_device(call, waiter, device.marker(stream))
        self._in_flight.let_go(call)

    def _follow_on_device(self, call: Call, queue: Any, has_passed: Question) -> None:
        communicator, suspect_from = call.communicator, clock.monotonic() + _SUSPECT_AFTER_S

        def finished() -> bool | None:
            passed = has_passed()
            if passed and clock.monotonic() > suspect_from and communicator.has_failed():
                # It never finished, so its record stays open. NCCL's watchdog is about to abort the rank.
                self._in_flight.unexplained_failure = True
                self._in_flight.abandon(call)
                return None
            return passed

        self._in_flight.follow(call, queue, finished)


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
