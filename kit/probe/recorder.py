"""One process's tracing state: its open trace, where its loop is, and the guard that keeps faults from the script."""

from __future__ import annotations

import functools
import itertools
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar, cast

from ..format import files
from ..format.entries import Process
from ..format.moment import Moment
from ..format.settings import ProbeMessage, Settings
from ..format.writer import TraceWriter
from . import stacks
from .in_flight import InFlight
from .interning import InternedTable
from .sites import FrameworkLabels, Sites
from .threads import PerThread

F = TypeVar("F", bound=Callable[..., Any])


class OpenTrace:
    """The trace of one world, with everything that holds ids of its table."""

    def __init__(self, stem: str, writer: TraceWriter, labels: FrameworkLabels, is_solo: bool = False) -> None:
        self.stem, self.writer, self.is_solo = stem, writer, is_solo
        self.gradient_collectives = 0
        self.lock = threading.RLock()
        self.table = InternedTable(writer, self.lock)
        self.sites = Sites(self.table, labels)
        self.in_flight = InFlight(writer.calls, self.lock)


class Recorder:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.on_open: list[Callable[[OpenTrace], None]] = []
        # Each is given DDP's reducer, and the frame that called it.
        self.on_forward: list[Callable[[Any, FrameType], None]] = []
        self.on_training_end: list[Callable[[Any, bool], None]] = []
        self.moment = Moment()
        self.labels = FrameworkLabels()
        self.local = PerThread()
        self.trace: OpenTrace | None = None
        self.has_traced = self.broken = False

    def forget(self) -> None:
        """A forked child starts with no trace: its parent's is not its to write."""
        if self.trace and self.trace.in_flight.open:
            import ctypes

            # Never freed, even at exit: a Work's destructor may wait for threads that only the parent has.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.trace))
        self.trace, self.local = None, PerThread()
        self.has_traced = self.broken = False

    def open(
        self, rank: int, world: int, rendezvous: str = "", may_restart: bool = False, solo: bool = False
    ) -> OpenTrace | None:
        """Begin the trace of a new world."""
        if self.broken:
            return None
        host, pid, settings = socket.gethostname(), os.getpid(), self.settings
        stacks.adopt("__main__")
        names = (files.trace_name(settings.launch, host, pid, number) for number in itertools.count())
        stems = (os.path.join(settings.folder, files.TRACE_FOLDER, name) for name in names)
        stem = next(stem for stem in stems if not os.path.exists(stem + files.CALLS_SUFFIX))
        process = Process(
            rank,
            world,
            host,
            pid,
            settings.launch,
            started=time.time_ns(),
            rendezvous=rendezvous,
            may_restart=may_restart,
            solo=solo,
            python=sys.version.split()[0],
            torch=_version("torch"),
            lightning=_version("pytorch_lightning") or _version("lightning"),
            torchmetrics=_version("torchmetrics"),
            own_roots=tuple(stacks.own_roots),
        )
        self.trace, self.has_traced = None, True
        trace = self.trace = OpenTrace(stem, TraceWriter(stem, process, settings.capacity), self.labels, solo)
        for callback in self.on_open:
            callback(trace)
        return trace

    def end_training(self, module: Any = None, is_exit: bool = False) -> None:
        """Tell the listeners that training is over, for one module or for all."""
        for callback in self.on_training_end:
            callback(module, is_exit)

    def give_up(self, reason: str) -> None:
        """Stop tracing and let training go on."""
        trace, self.trace = self.trace, None
        if self.broken:
            return
        self.broken = True
        if trace:
            trace.writer.mark_incomplete()
            trace.in_flight.abandon_all()
        self.settings.tell(ProbeMessage.FAULT, reason)

    def absorb(self, error: Exception) -> None:
        """A fault of the probe's ends the trace, never the script."""
        if stacks.came_from_signal_handler(error):
            self.give_up(f"a signal handler raised {type(error).__name__} in the middle of a record")
            raise error
        self.give_up(f"{type(error).__name__}: {error}")

    def guarded(self, function: F) -> F:
        """`function`, with its faults absorbed. It then returns None."""

        @functools.wraps(function)
        def guard(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except Exception as error:
                self.absorb(error)
                return None

        return cast(F, guard)


def _version(package: str) -> str:
    return str(getattr(sys.modules.get(package), "__version__", ""))
