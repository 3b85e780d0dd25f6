"""One process's tracing state: its open trace, where its loop is, and the collectives still in flight."""

from __future__ import annotations

import functools
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar, cast

from ..format.settings import Settings
from . import layout, stacks
from .writer import TraceWriter

F = TypeVar("F", bound=Callable[..., Any])
Anchor = tuple[FrameType | None, int]  # a frame, and a hash of the stack above it
_MOST_IN_FLIGHT = 4096


class Call:
    """A collective in flight. `finished()` gives True or False once it has succeeded or failed, and None before."""

    __slots__ = ("channel", "finished", "index", "on_device", "stack", "state", "thread", "work", "writer")

    def __init__(self, writer: TraceWriter, index: int, state: int, thread: int, stack: tuple[int, ...]) -> None:
        self.writer, self.index, self.state, self.thread, self.stack = writer, index, state, thread, stack
        self.on_device = False
        self.channel: Channel | None = None
        self.work: Any = None
        self.finished: Callable[[], bool | None] | None = None


class Channel:
    """A group, or one direction between two of its ranks: it numbers the collectives that must pair up."""

    __slots__ = ("id", "position", "ranks")

    def __init__(self, group_id: int, ranks: tuple[int, ...]) -> None:
        self.id, self.ranks, self.position = group_id, ranks, 0

    def advance(self) -> int:
        self.position += 1
        return self.position - 1


class Recorder:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.on_open: list[Callable[[], None]] = []
        self.moment: tuple[int, ...] = layout.NO_MOMENT
        self.current_hook: Callable[[], str] = str
        self.find_callback: Callable[[list[FrameType]], str] = lambda frames: ""
        self.name_metric: Callable[[Any], str] = lambda metric: ""
        # Labels for the collectives issued while they are set.
        self.reducing: tuple[str, str, int | None] | None = None  # key, level, id of the line that logged it
        self.computing: Any = None
        self.meeting = ""
        self.anchor: Anchor = (None, 0)
        self.forget()

    def forget(self) -> None:
        """Start with no trace. A forked child does too: its parent's is not its to write."""
        self.lock = threading.RLock()
        self.writer: TraceWriter | None = None
        self.stem = ""
        self.broken = False
        self._clear()

    def _clear(self) -> None:
        self.in_flight: dict[int, Call] = {}
        self.by_work: dict[int, Call] = {}
        self.unexplained_failure = False
        self.interned: dict[Any, Any] = {}  # everything that holds ids of this trace's table
        self._codes: dict[int, CodeType] = {}  # kept alive, since stacks are interned by their ids
        self._threads = {threading.main_thread().ident: 0}

    def open(self, rank: int, world: int, **facts: Any) -> TraceWriter | None:
        """Begin the trace of a new world."""
        if self.broken:
            return None
        host, settings = socket.gethostname(), self.settings
        stacks.adopt("__main__")
        with self.lock:
            for number in range(sys.maxsize):
                name = layout.trace_name(settings.launch, host, os.getpid(), number)
                self.stem = os.path.join(settings.folder, layout.TRACE_FOLDER, name)
                if not os.path.exists(self.stem + layout.CALLS_SUFFIX):
                    break
            process = {"rank": rank, "world": world, "host": host, "pid": os.getpid(), "launch": settings.launch}
            process |= {"started": time.time_ns(), "python": sys.version.split()[0], "own_roots": stacks.own_roots}
            for package in ("torch", "lightning", "pytorch_lightning", "torchmetrics"):
                if version := getattr(sys.modules.get(package), "__version__", None):
                    process[package.removeprefix("pytorch_")] = str(version)
            self.writer = None
            self._clear()
            self.writer = TraceWriter(self.stem, process | facts, settings.capacity)
            self.writer.add("site")  # Site 0 stands in once the table is full.
        for callback in self.on_open:
            callback()
        return self.writer

    def give_up(self, reason: str) -> None:
        """Stop tracing and let training go on."""
        writer, self.writer = self.writer, None
        if self.broken:
            return
        self.broken = True
        self._clear()
        if writer:
            writer.mark_incomplete()
        self.settings.tell("fault", reason)

    def guarded(self, function: F) -> F:
        """A fault in `function` ends the trace, never the script."""

        @functools.wraps(function)
        def guard(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except Exception as error:
                if stacks.came_from_signal_handler(error):
                    self.give_up(f"a signal handler raised {type(error).__name__} in the middle of a record")
                    raise
                self.give_up(f"{type(error).__name__}: {error}")
                return None

        return cast(F, guard)

    def add(self, kind: str, /, **fields: Any) -> int | None:
        with self.lock:
            return self.writer.add(kind, **fields) if self.writer else None

    def add_once(self, kind: str, /, **fields: Any) -> int | None:
        identity = (kind, repr(fields))
        if identity not in self.interned:
            self.interned[identity] = self.add(kind, **fields)
        return self.interned[identity]

    def note_limit(self, text: str) -> None:
        self.add_once("limit", text=text)

    def frame_id(self, row: stacks.Row) -> int | None:
        if row not in self.interned:
            self.interned[row] = self.add("frame", row=row)
        return self.interned[row]

    def channel(self, name: str, ranks: tuple[int, ...], backend: str, timeout: float | None = None) -> Channel:
        return Channel(self.add("group", name=name, ranks=ranks, backend=backend, timeout=timeout) or 0, ranks)

    def site(self, frame: FrameType | None) -> tuple[int, int, tuple[int, ...]]:
        """The id of the site that `frame` is at, the number of its thread, and its stack as `stacks.place_id`s."""
        thread = self._threads.get(threading.get_ident())
        callers: list[FrameType] = []
        if thread is None:
            thread, callers = self._number_thread(frame)
        if frame and not thread and self.reducing and self.reducing[1] == "step":
            # Lightning takes one way from the anchored self.log to each of its ops, so the ends tell the whole stack.
            stack: tuple[int, ...] = (stacks.place_id(frame), self.anchor[1])
        else:
            stack = self._places(frame)
        if callers:
            stack += tuple(map(stacks.place_id, callers))
        hook, metric, error = self.current_hook(), self.computing, sys.exc_info()[1]
        owner = (type(metric).__name__, self.name_metric(metric)) if metric is not None else None
        identity = (stack, hook, self.reducing, owner, self.meeting, error and type(error))
        site = self.interned.get(identity)
        if site is None:
            if not self.writer or self.writer.is_full("site"):
                self.note_limit("too many distinct stacks or keys: later new ones were recorded without their stack")
                return 0, thread, stack
            frames = stacks.outward(frame) + callers
            self._codes |= {id(each.f_code): each.f_code for each in frames}
            fields: dict[str, Any] = {"stack": [self.frame_id(row) for row in stacks.rows(frames)], "hook": hook}
            fields |= {"meeting": self.meeting, "callback": self.find_callback(frames)}
            fields |= dict(zip(("key", "level", "logged_at"), self.reducing or (), strict=False))
            fields |= dict(zip(("metric", "attribute"), owner or (), strict=False))
            if isinstance(error, Exception):
                fields["handling"] = stacks.describe(error)
            site = self.interned[identity] = self.add("site", **fields)
        return site or 0, thread, stack

    def thread_number(self, thread: threading.Thread) -> int | None:
        return self._threads.get(thread.ident)

    def _number_thread(self, frame: FrameType | None) -> tuple[int, list[FrameType]]:
        """A new thread's number, and the frames of another thread that it works for."""
        if threading.current_thread().name == "ranktrace":  # It records only on the main thread's behalf.
            return 0, []
        if frame and stacks.outward(frame)[-1].f_code.co_filename == threading.__file__:
            self._threads[threading.get_ident()] = number = min(len(self._threads), 255)
            return number, []
        # Autograd's device threads have no Python caller: they work for the main thread, which is in backward().
        return 0, stacks.outward(sys._current_frames().get(threading.main_thread().ident or 0))

    def _places(self, frame: FrameType | None) -> tuple[int, ...]:
        anchor, above = self.anchor
        places = []
        while frame is not anchor and frame is not None:
            places.append(id(frame.f_code) * 65536 + frame.f_lasti)  # stacks.place_id, inlined
            frame = frame.f_back
        return (*places, above if frame else 0)

    def anchor_at(self, frame: FrameType) -> Anchor:
        """Walk the stack above a running frame once, not for each collective below it. Returns the old anchor."""
        previous = self.anchor
        self.anchor = frame, hash(self._places(frame.f_back))
        return previous

    def begin(
        self, frame: FrameType | None, signature: int, position: int, elements: int, state: int, timed: bool = False
    ) -> Call | None:
        """Write a collective's record. This comes before the op is issued, since Gloo may abort the process in it."""
        with self.lock:
            writer = self.writer
            if not writer:
                return None
            if self.in_flight:
                self.poll()
                if len(self.in_flight) > _MOST_IN_FLIGHT:  # Sends that nobody waits for never finish.
                    self._drop(next(iter(self.in_flight.values())))
            site, thread, stack = self.site(frame)
            index = writer.calls.append(
                0, state, timed, thread, *self.moment, time.time_ns(), elements, position & 0xFFFFFFFF, site, signature
            )
            call = self.in_flight[index] = Call(writer, index, state, thread, stack)
            return call

    def set_state(self, call: Call, state: int, timed: bool = False) -> None:
        with self.lock:
            if self.in_flight.get(call.index) is call:
                call.state = state
                call.writer.calls.set_state(call.index, state, 0, timed)

    def finish(self, call: Call, state: int = layout.DONE) -> None:
        with self.lock:
            if self.in_flight.get(call.index) is call:
                call.writer.calls.set_state(call.index, state, time.time_ns(), False)
                self._drop(call)
                if state == layout.DONE:
                    self.unexplained_failure = False

    def fail(self, call: Call, error: BaseException | None = None) -> None:
        """Mark the error as a collective's, so that it is not taken for the cause of a crash."""
        if error is None:
            self.unexplained_failure = True
        else:
            error.__dict__["_ranktrace_from_peer"] = True
        self.finish(call, layout.FAILED)

    def came_from_peer(self, error: BaseException) -> bool:
        if self.in_flight and isinstance(error, RuntimeError):
            time.sleep(0.05)  # Gloo wakes DDP with a failure just before it marks the op as over.
        self.poll()
        chain: list[BaseException] = []
        link: BaseException | None = error
        while link and link not in chain:
            chain.append(link)
            link = link.__cause__ or link.__context__
        if "_ranktrace_from_peer" in chain[-1].__dict__:
            return True
        # Gloo's errors have no type of their own.
        return any(
            isinstance(link, RuntimeError) and (self.unexplained_failure or "gloo/transport" in str(link))
            for link in chain
        )

    def _drop(self, call: Call) -> None:
        del self.in_flight[call.index]
        self.by_work.pop(id(call.work), None)
        call.work = call.finished = None

    def poll(self) -> None:
        """Close the records of collectives that were waited for where no wrapper can see it, as DDP's are."""
        with self.lock:
            for call in list(self.in_flight.values()):
                succeeded = call.finished() if call.finished else None
                if succeeded:
                    self.finish(call)
                elif succeeded is not None:
                    self.fail(call)

    def release(self) -> None:
        """Let go of every Work, so that a group's end comes when it would without the probe."""
        with self.lock:
            self.poll()
            for call in list(self.in_flight.values()):
                self._drop(call)
