"""Records how a process ends: its exception, its fatal signal, or the status that its parent collects."""

from __future__ import annotations

import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from types import FrameType, ModuleType
from typing import Any

from ..format.ends import append_end, record_exit, record_kill
from ..format.entries import CLEAN_UP_COLLECTIVES, FailureEntry
from ..format.frames import Stack
from ..format.moment import Moment
from ..format.settings import rank_from_environment
from . import inert, stacks, threads
from .blame import came_from_peer
from .exceptions import describe
from .patching import Function, wrap
from .recorder import OpenTrace, Recorder
from .sampling import Sampler

# Facts are kept on the exception itself, as plain data: its id may be used again, and it may be pickled.
_FIRST_SEEN = "_ranktrace_first_seen"
_PROGRAM_ROOTS = ("<module>", "_run_module_as_main")


class Failures:
    def __init__(self, recorder: Recorder, sampler: Sampler, catch_up: Callable[[OpenTrace], None]) -> None:
        self._recorder, self._sampler, self._catch_up = recorder, sampler, catch_up
        self.on_error: list[Callable[[BaseException, OpenTrace], None]] = []  # once for each, with its traceback
        self.record = recorder.guarded(self._record)
        self.forget()

    def forget(self) -> None:
        self._reported = self._has_device_fault = False
        self._latest: tuple[FailureEntry, int] | None = None  # the last failure, and the collectives issued by then

    def install(self) -> None:
        guarded = self._recorder.guarded
        note_exit_call, note_sudden_exit = guarded(self._note_exit_call), guarded(self._note_sudden_exit)

        @wrap(sys, "excepthook")
        def _hook(show: Function, kind: type, error: BaseException, traceback: Any) -> None:
            if _has_ended_the_program(error):
                self.record(error, fatal=True)
            show(kind, error, traceback)

        @wrap(sys, "exit")
        def _exit(leave: Function, status: Any = None) -> None:
            note_exit_call(status, sys._getframe())
            leave(status)

        @wrap(os, "_exit")
        def _exit_now(leave: Function, status: int) -> None:
            try:
                if self._recorder.has_traced and type(status) is int:
                    note_sudden_exit(status & 0xFF, stacks.outside_probe(sys._getframe()))
            finally:
                leave(status)

        for name in ("wait", "waitpid", "wait3", "wait4"):
            wrap(os, name)(self._note_status)
        for name in ("kill", "killpg"):
            wrap(os, name)(self._note_kill)

    def _note_status(self, wait: Function, *args: Any, **kwargs: Any) -> Any:
        result = wait(*args, **kwargs)
        child, status = result[:2]
        if child > 0 and (os.WIFEXITED(status) or os.WIFSIGNALED(status)):
            settings = self._recorder.settings
            record_exit(settings.folder, settings.launch, child, os.waitstatus_to_exitcode(status))
        return result

    def _note_exit_call(self, status: Any, callers: FrameType) -> None:
        """torch's spawn, and many a script, turn an exception into a status, and multiprocessing passes that on."""
        fails, cause = _is_failing(status), sys.exc_info()[1]
        if fails and cause is not None:
            self._record(cause, exits=True)
        elif self._recorder.trace and not self._reported:
            earlier = self._recent_failure()
            if earlier and (earlier.kind != "SystemExit" or earlier.exits) == fails:
                self._write(replace(earlier, exits=fails))
            else:
                self._record(SystemExit(status), callers=callers, exits=fails)

    def _note_sudden_exit(self, status: int, caller: FrameType | None) -> None:
        """os._exit runs no exit handler, and a shell that collects the status tells nobody."""
        settings, trace = self._recorder.settings, self._recorder.trace
        if trace and trace.lock.acquire(timeout=0.2):  # It is often a watchdog's last resort, which must not wait.
            try:
                self._catch_up(trace)
                if caller and stacks.is_users(caller.f_code):
                    self._note_exit_call(status, caller)
            finally:
                trace.lock.release()
        record_exit(settings.folder, settings.launch, os.getpid(), status)

    def _recent_failure(self) -> FailureEntry | None:
        """The last failure, unless the rank has carried on from it."""
        trace, (failure, count) = self._recorder.trace, self._latest or (None, 0)
        return failure if trace and 0 <= trace.writer.calls.count - count <= CLEAN_UP_COLLECTIVES else None

    def note_device_fault(self, error: BaseException) -> None:
        """The probe's own question to the device met it. NCCL's watchdog may abort the rank before the script does."""
        if not self._has_device_fault:
            self._has_device_fault = True
            self.record(error, callers=stacks.stack_from(self._sampler.take().stack(threads.main_ident())))

    def note_unwinding(self, error: BaseException) -> None:
        """An exception is on its way out of a loop, and no hook has seen it yet."""
        if not inert.is_a(error, SystemExit):
            self._record(error)
        elif not self._recent_failure():  # It was raised without sys.exit.
            status = inert.attribute(error, "code")
            self._record(SystemExit(status).with_traceback(error.__traceback__), exits=_is_failing(status))

    def _note_kill(self, kill: Function, pid: int, number: int) -> None:
        """Launchers end the other ranks once one has failed, and those deaths are not the cause."""
        if type(pid) is int and type(number) in (int, signal.Signals) and number in (signal.SIGTERM, signal.SIGKILL):
            settings = self._recorder.settings
            record_kill(settings.folder, settings.launch, pid)
        kill(pid, number)

    def watch_processes(self, module: ModuleType) -> None:
        """multiprocessing prints a child's exception itself, without the hook."""

        @wrap(module.BaseProcess, "run")
        def _(run: Function, process: Any) -> Any:
            try:
                return run(process)
            except Exception as error:
                self.record(error, fatal=True)
                raise

    def at_exit(self) -> None:
        """Covers a script that replaced the exception hook."""
        error = getattr(sys, "last_value", None)
        # A prompt or a test runner sets it too, for an exception that it has caught.
        if error is not None and error.__traceback__ and _is_program_root(error.__traceback__.tb_frame):
            self.record(error, fatal=True)

    def _record(
        self, error: BaseException, fatal: bool = False, callers: FrameType | Stack | None = None, exits: bool = False
    ) -> None:
        recorder = self._recorder
        if self._reported:
            return
        failure = describe(error, callers if isinstance(callers, tuple) else stacks.stack_of(stacks.outward(callers)))
        marks = inert.attributes(error)
        if marks.get(_FIRST_SEEN, [None])[0] != os.getpid():
            hook, moment = recorder.labels.current_hook(), tuple(map(int, recorder.moment))
            from_peer = came_from_peer(error, recorder.trace.in_flight if recorder.trace else None)
            marks[_FIRST_SEEN] = os.getpid(), failure.time, hook, moment, from_peer
            for callback in self.on_error:
                if recorder.trace:
                    callback(error, recorder.trace)
        _, first_seen, hook, moment, from_peer = marks[_FIRST_SEEN]
        failure = replace(
            failure, time=first_seen, hook=hook, moment=Moment(*moment), from_peer=from_peer, fatal=fatal, exits=exits
        )
        if trace := recorder.trace:
            self._latest = failure, trace.writer.calls.count
            self._write(failure)
        else:
            failure = replace(failure, rank=rank_from_environment(), host=socket.gethostname(), pid=os.getpid())
            append_end(recorder.settings.folder, recorder.settings.launch, failure)
        self._reported = fatal

    def _write(self, failure: FailureEntry) -> None:
        trace = self._recorder.trace
        if trace and (failure.fatal or not trace.table.is_full(FailureEntry)):
            trace.table.add(failure)


def _is_failing(status: Any) -> bool:
    """As the interpreter reads the argument of sys.exit."""
    return int.__bool__(status) if inert.is_a(status, int) else status is not None


def _is_program_root(frame: FrameType) -> bool:
    return frame.f_back is None and frame.f_code.co_name in _PROGRAM_ROOTS


def _has_ended_the_program(error: BaseException) -> bool:
    """The interpreter calls the hook once the program's frames are gone. A script or a prompt may call it any time."""
    is_uncaught = error is getattr(sys, "last_value", None) and threading.get_ident() == threads.main_ident()
    return is_uncaught and not _is_program_root(stacks.outward(sys._getframe())[-1])
