"""Keeps the records of the collectives that have begun and not ended: who waits for each, and when it ends."""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

from ..format import clock
from ..format.records import NO_CONTEXT, CallFlag, State
from ..format.writer import CallRing, pack_opening
from .sites import KnownSite
from .threads import Issuer

# Plain numbers: an enum's members are slow to look up and to combine, and these are used for every collective.
OUTSTANDING, WAITING, DONE = int(State.OUTSTANDING), int(State.WAITING), int(State.DONE)
FAILED, WITHDRAWN = int(State.FAILED), int(State.WITHDRAWN)
TIMED, JOINS_BATCH, CONNECTING = int(CallFlag.TIMED), int(CallFlag.JOINS_BATCH), int(CallFlag.CONNECTING)

# True or False once an operation has succeeded or failed, and None before.
Question = Callable[[], "bool | None"]


class Call:
    """A collective in flight, or a batch of them that was launched together."""

    # Defaults on the class, since most calls never change them.
    joined: tuple[int, ...] = ()  # the indices of the batch's other records
    waiter = NO_CONTEXT
    waiting_threads: tuple[int, ...] = ()
    communicator: Any = None
    request: Any = None
    index = -1
    device: int | None = None  # the GPU that it is queued on
    is_awaited_next = False  # by torch's own Python, on the thread that issued it
    awaited_natively = False  # by C++, on the host
    blocks_host = False  # a wait for it holds up the thread too, although it is on a device
    ends_in_wait = False  # and it is over when that wait returns
    work: Any = None
    work_id = 0
    queue: Hashable = None
    finished: Question | None = None

    def __init__(
        self, site: KnownSite, issuer: Issuer, state: int, flags: int, stream: int, signature: int, elements: int
    ) -> None:
        self.site, self.issuer, self.state, self.flags = site, issuer, state, flags
        self.site_id, self.signature, self.elements = site.id, signature, elements
        if state == WAITING:
            self.waiter, self.waiting_threads = issuer
        self.opening = pack_opening(state, flags, self.waiter, issuer.context, stream)


class InFlight:
    def __init__(self, ring: CallRing, lock: threading.RLock) -> None:
        self._ring, self._lock = ring, lock
        self.open: dict[int, Call] = {}
        self.by_work: dict[int, Call] = {}
        # Operations mostly end in the order of their queue, a communicator or a stream, so only its first is polled.
        self._queues: OrderedDict[Hashable, OrderedDict[int, Call]] = OrderedDict()
        self.unexplained_failure = False
        self.latest_start = self.latest_site = 0

    def begin(
        self,
        site: KnownSite,
        issuer: Issuer,
        moment: tuple[int, ...],
        signature: int,
        position: int,
        state: int,
        flags: int = 0,
        elements: int = 0,
        stream: int = NO_CONTEXT,
    ) -> Call:
        """Write a collective's record. This comes before the op is issued, since Gloo may abort the process in it."""
        call = Call(site, issuer, state, flags, stream, signature, elements)
        self.begin_again(call, moment, position, state)
        return call

    def begin_again(self, call: Call, moment: tuple[int, ...], position: int, state: int) -> None:
        """A call that has ended, and that only its thread knew of, can stand for the next one that is like it."""
        with self._lock:
            if self._queues:
                self._poll_next_queue()
            call.state, self.latest_site = state, call.site_id
            start = self.latest_start = clock.time_ns()
            index = call.index = self._ring.begin(call.opening, moment, start, position, call)
            self.open[index] = call

    def finish_awaited(self, call: Call) -> None:
        """As `finish`, for a call that only its own thread knows of, so that it needs no lock."""
        call.state, self.unexplained_failure = DONE, False
        if self.open.pop(call.index, None):
            self._ring.set_end(call.index, clock.time_ns(), DONE)

    def join(self, first: Call, others: list[Call]) -> None:
        """From now on `first` stands for them all."""
        with self._lock:
            first.joined += tuple(index for other in others for index in (other.index, *other.joined))
            for other in others:
                self._drop(other)

    def wait(self, call: Call, waiter: int, threads: tuple[int, ...] = (), flags: int = 0) -> None:
        """`waiter` cannot go on until the call has finished. It is a stream, or a host context with `threads`."""
        with self._lock:
            call.state, call.waiter, call.waiting_threads = WAITING, waiter, threads
            self._write(call, 0, flags)

    def stop_waiting(self, call: Call) -> None:
        with self._lock:
            call.state, call.waiter, call.waiting_threads = OUTSTANDING, NO_CONTEXT, ()
            if call.device is not None:  # It was followed only while its thread was inside the call.
                self._unfollow(call)
            self._write(call, 0, 0)

    def finish(self, call: Call, state: int = DONE) -> None:
        with self._lock:
            call.state = state
            self._write(call, clock.time_ns(), 0)
            self._drop(call)
            if state == DONE:
                self.unexplained_failure = False

    def fail(self, call: Call) -> None:
        """It failed where no exception could be marked, so the script's next error may be about it."""
        self.unexplained_failure = True
        self.finish(call, FAILED)

    def _write(self, call: Call, end: int, flags: int) -> None:
        index, ring = call.index, self._ring
        if index in self.open:
            flags |= call.flags & ~CONNECTING
            last = ring.count - 1
            ring.set_progress(index, end, call.state, flags, call.waiter, 0 if end else last - index)
            for index in call.joined:
                ring.set_progress(index, end, call.state, flags | JOINS_BATCH, call.waiter, 0 if end else last - index)

    def hold(self, call: Call, work: Any) -> None:
        """While the probe holds a Work, the script gets that same object, so a wait on it is recognised."""
        with self._lock:
            if call.index in self.open:
                call.work, call.work_id = work, id(work)
                self.by_work[call.work_id] = call

    def hold_weakly(self, call: Call) -> None:
        """The script has the Work by now, and nothing but its wait can end the call."""

        def abandon(_: Any) -> None:  # It may run anywhere, so it takes no lock.
            self.by_work.pop(call.work_id, None)
            self.open.pop(call.index, None)
            call.work = None

        with self._lock:
            if call.finished:
                self._unfollow(call)
                call.work = weakref.ref(call.work, abandon)

    def let_go(self, call: Call) -> None:
        """A Work holds its operation's tensors."""
        if call.work is not None:
            self.by_work.pop(call.work_id, None)
            call.work = None

    def follow(self, call: Call, queue: Hashable, finished: Question) -> None:
        """Poll a call whose end no wrapper will see."""
        with self._lock:
            self._unfollow(call)
            if call.index in self.open:
                call.queue, call.finished = queue, finished
                self._queues.setdefault(queue, OrderedDict())[call.index] = call

    def _unfollow(self, call: Call) -> None:
        if call.finished:
            queue = self._queues[call.queue]
            del queue[call.index]
            if not queue:
                del self._queues[call.queue]
            call.finished = None

    def _drop(self, call: Call) -> None:
        self.open.pop(call.index, None)
        if call.finished:
            self._unfollow(call)
        if call.work is not None:
            self.let_go(call)

    def _poll(self, call: Call) -> bool:
        succeeded = call.finished() if call.finished else None
        if succeeded:
            self.finish(call)
        elif succeeded is not None:
            self.fail(call)
        return succeeded is not None

    def _poll_next_queue(self) -> None:
        name, queue = next(iter(self._queues.items()))
        self._queues.move_to_end(name)
        while queue and self._poll(next(iter(queue.values()))):
            pass

    def poll_queues(self) -> None:
        with self._lock:
            for _ in range(len(self._queues)):
                if self._queues:
                    self._poll_next_queue()

    def poll_all(self) -> None:
        with self._lock:
            for call in self.calls():
                self._poll(call)

    def calls(self) -> list[Call]:
        return list(self.open.values())

    def abandon(self, call: Call) -> None:
        """Stop following a call, and leave its record as it is."""
        with self._lock:
            self._drop(call)

    def abandon_all(self) -> None:
        for call in self.calls():
            self.abandon(call)
