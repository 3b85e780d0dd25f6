"""Plays multi-rank schedules without processes, and gives the recording that the probe would have made."""

import dataclasses
import random
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kit.format.entries import Context, ContextKind, Process
from kit.format.frames import Frame
from kit.format.launch import Launch
from kit.format.records import NO_CONTEXT, CallFlag, DeviceWait, RankFlag, State
from kit.model.collective import Communicator, Signature, Site
from kit.model.recording import Attempt, Recording
from kit.model.trace import CALL_DTYPE, Trace

LAUNCH = "launch"
FIRST_STREAM = 100  # among the contexts' ids


class Op(NamedTuple):
    """Besides collectives: "wait" for the thread's asynchronous ones, "item" for its stream, and "synchronize"."""

    op: str
    communicator: Communicator | None = None
    line: int = 0
    elements: int = 1
    key: str = ""
    peer: int | None = None
    root: int | None = None
    waits: bool = True
    timed: bool = False
    thread: int = 0
    stream: int = 0
    joins_batch: bool = False


def world(size, name="0", backend="gloo", **options):
    return Communicator(name, tuple(range(size)), backend, **options)


def end(trace, last_seen=None, flags=None, **facts):
    """`facts` are fields of the trace's `exit`."""
    heartbeat = trace.heartbeat
    heartbeat.time = heartbeat.time if last_seen is None else last_seen
    heartbeat.flags = heartbeat.flags if flags is None else flags
    trace.exit = dataclasses.replace(trace.exit, **facts)


@dataclasses.dataclass(eq=False)
class Issued:
    op: Op
    index: int
    batch: int  # the index of its first member
    position: int
    on_device: bool
    start: int
    end: int = 0
    waiter: int = NO_CONTEXT
    waited_from: int = 0

    @property
    def meets(self):
        return self.op.op, self.op.elements, self.op.root, self.op.communicator, self.position


class Rank:
    def __init__(self, program):
        threads = {0} | {op.thread for op in program}
        self.to_do = {thread: [op for op in program if op.thread == thread] for thread in threads}
        self.issued, self.positions, self.has_left = [], Counter(), False

    @property
    def open(self):
        return [each for each in self.issued if not each.end]

    def has_begun(self, own):
        earlier = [each for each in self.open if each.on_device and each.batch < own.batch]
        return not own.on_device or not any(
            (each.waiter == FIRST_STREAM + own.op.stream and each.waited_from <= own.index)
            or (each.op.communicator == own.op.communicator and each.op.peer is None and own.op.peer is None)
            for each in earlier
        )

    def device_wait(self, thread):
        """A main thread that has nothing left to do synchronizes."""
        last = Op("synchronize" if thread == 0 else "")
        step, queued = next(iter(self.to_do[thread]), last), [each for each in self.open if each.on_device]
        if step.op == "item" and any(each.waiter == FIRST_STREAM + step.stream for each in queued):
            return DeviceWait.STREAM
        return DeviceWait.DEVICE if step.op == "synchronize" and queued else DeviceWait.NONE

    def waits_on_host(self, thread):
        return any(each.waiter == thread for each in self.open)

    def is_held(self, thread):
        return self.waits_on_host(thread) or self.device_wait(thread)


class Simulation:
    """On a device, a host issues without waiting and its streams run that in order, as with NCCL."""

    def __init__(self, programs, on_device=False, name="world"):
        self.ranks, self.on_device, self.name = list(map(Rank, programs)), on_device, name
        self.clock = 1

    def _has_begun(self, peer, wanted):
        rank = self.ranks[peer]
        return any(wanted(each) and (each.end or rank.has_begun(each)) for each in rank.issued)

    def _can_finish(self, rank, own):
        op = own.op
        if op.peer is not None:
            other_end = ({"send": "recv", "recv": "send"}[op.op], op.communicator, rank, own.position)
            return self._has_begun(
                op.peer, lambda each: (each.op.op, each.op.communicator, each.op.peer, each.position) == other_end
            )
        needed = op.communicator.ranks if op.root in (None, rank) else [op.root]  # Leaves need only the root.
        return all(self._has_begun(peer, lambda each: each.meets == own.meets) for peer in needed)

    def moves(self):
        for number, rank in enumerate(self.ranks):
            batches = {}
            for each in rank.open:
                batches.setdefault(each.batch, []).append(each)
            for batch in batches.values():
                if all(rank.has_begun(each) and self._can_finish(number, each) for each in batch):
                    yield self._complete, batch
            for thread, to_do in rank.to_do.items():
                if to_do and not rank.is_held(thread):
                    yield self._step, (rank, thread)
            if not (rank.has_left or batches or any(rank.to_do.values())):
                yield self._leave, rank

    def _complete(self, batch):
        for each in batch:
            each.end = self.clock

    def _leave(self, rank):
        rank.has_left = True

    def _step(self, who):
        rank, thread = who
        to_do = rank.to_do[thread]
        op, first = to_do.pop(0), len(rank.issued)
        if op.op == "wait":
            self._wait(rank, op, [each for each in rank.open if each.op.thread == thread and each.waiter == NO_CONTEXT])
        elif op.communicator:
            self._issue(rank, op, first)
            while to_do and to_do[0].joins_batch:
                self._issue(rank, to_do.pop(0), first)
            self._wait(rank, op, rank.issued[first:] if op.waits else [])

    def _issue(self, rank, op, batch):
        route = op.communicator if op.peer is None else (op.communicator, op.op, op.peer)
        rank.positions[route] += 1
        on_device = self.on_device or op.communicator.backend == "nccl"
        rank.issued.append(Issued(op, len(rank.issued), batch, rank.positions[route], on_device, self.clock))

    def _wait(self, rank, op, awaited):
        for each in awaited:
            each.waiter = FIRST_STREAM + op.stream if each.on_device else op.thread
            each.waited_from = len(rank.issued)

    def move(self, chance):
        """Makes one legal move, if there is one."""
        if moves := list(self.moves()):
            self.clock += 1
            action, subject = chance.choice(moves)
            action(subject)
        return bool(moves)

    def play(self, seed=0):
        """Yields after every move, in a random legal order, until no rank can move."""
        chance = random.Random(seed)
        while self.move(chance):
            yield

    def finish(self, seed=0):
        for _ in self.play(seed):
            pass
        return self.recording()

    @property
    def is_over(self):
        return all(rank.has_left for rank in self.ranks)

    def traces(self):
        return [self._trace(number, rank) for number, rank in enumerate(self.ranks)]

    def recording(self):
        launch = Launch(LAUNCH, ended=self.clock, status=0) if self.is_over else Launch(LAUNCH)
        return Recording([Attempt(dict(enumerate(self.traces())))], [launch])

    def _trace(self, number, rank):
        process = Process(number, len(self.ranks), pid=number, launch=LAUNCH, rendezvous=self.name)
        trace = Trace(process, np.zeros(len(rank.issued), CALL_DTYPE), path=Path(f"{self.name}-{number}"))
        trace.contexts = {thread: Context() for thread in rank.to_do}
        for each in rank.issued:
            _record(trace, each)
        heartbeat = trace.heartbeat
        heartbeat.time, heartbeat.device_wait = self.clock, rank.device_wait(0)
        if rank.has_left:
            heartbeat.flags = RankFlag.EXITING
        elif heartbeat.device_wait or any(each.waiter != NO_CONTEXT for each in rank.open):
            # The probe sees a wait for the device on the main thread only.
            others = any(to_do and not rank.waits_on_host(thread) for thread, to_do in rank.to_do.items() if thread)
            heartbeat.flags = RankFlag.BLOCKED | (RankFlag.OTHER_THREADS if others or not rank.is_held(0) else 0)
        return trace


def _record(trace, issued):
    op = issued.op
    frame = Frame("train.py", op.line, "main", f"line {op.line}", True)
    site = Site((frame,), key=op.key, level="step", logged_at=frame) if op.key else Site((frame,))
    dtype = "" if op.op == "barrier" else "float32"
    trace.sites.append(site)
    trace.signatures.append(
        Signature(op.op, op.communicator, dtype, root=op.root, peer=op.peer, on_device=issued.on_device)
    )
    stream = FIRST_STREAM + op.stream if issued.on_device else NO_CONTEXT
    for context in {stream, issued.waiter} - {NO_CONTEXT, *trace.contexts}:
        trace.contexts[context] = Context(ContextKind.STREAM)
    fields = {
        "site": issued.index,
        "signature": issued.index,
        "state": State.DONE if issued.end else State.OUTSTANDING if issued.waiter == NO_CONTEXT else State.WAITING,
        "flags": (CallFlag.TIMED if op.timed else 0) | (CallFlag.JOINS_BATCH if op.joins_batch else 0),
        "waited_after": max(issued.waited_from - issued.index - 1, 0),
        "stream": stream,
        "epoch": -1,
        **{name: getattr(op, name) for name in ("elements", "thread")},
        **{name: getattr(issued, name) for name in ("position", "start", "end", "waiter")},
    }
    for name, value in fields.items():
        trace.calls[name][issued.index] = value
