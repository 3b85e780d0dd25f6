"""Records how a process ends: its exception, its fatal signal, or the status that its parent collects."""

from __future__ import annotations

import faulthandler
import os
import signal
import socket
import sys
import time
from types import FrameType, ModuleType
from typing import Any

from ..format.settings import rank_from_environment
from . import layout, stacks
from .patching import Function, wrap
from .recorder import Recorder
from .writer import append_end


class Failures:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._first_seen: tuple[int, dict[str, Any]] | None = None  # an exception's id, and how things stood then
        self._reported = False
        self._dump_file: int | None = None
        self._latest: tuple[dict[str, Any], int] | None = None  # the last failure, and the collectives issued by then
        self.record = recorder.guarded(self._record)
        self._record_exit_call = recorder.guarded(self._note_exit_call)

    def install(self) -> None:
        @wrap(sys, "excepthook")
        def _hook(show: Function, kind: type, error: BaseException, traceback: Any) -> None:
            self.record(error, fatal=True)
            show(kind, error, traceback)

        @wrap(sys, "exit")
        def _exit(leave: Function, status: Any = None) -> None:
            self._record_exit_call(status, sys._getframe())
            leave(status)

        @wrap(os, "waitpid")
        def _wait(wait: Function, pid: int, options: int) -> tuple[int, int]:
            child, status = wait(pid, options)
            if child > 0 and (os.WIFEXITED(status) or os.WIFSIGNALED(status)):
                settings = self._recorder.settings
                record_exit(settings.folder, settings.launch, child, os.waitstatus_to_exitcode(status))
            return child, status

        for name in ("kill", "killpg"):
            wrap(os, name)(self._note_kill)

    def _note_exit_call(self, status: Any, callers: FrameType) -> None:
        """torch's spawn, and many a script, turn an exception into a status, and multiprocessing passes that on."""
        if status and (cause := sys.exc_info()[1]):
            self._record(cause, exits=True)
        elif self._recorder.writer and not self._reported:
            earlier = self._recent_failure()
            if earlier and (earlier["kind"] != "SystemExit" or earlier["exits"]) == bool(status):
                self._write(earlier | {"exits": bool(status)})
            else:
                self._record(SystemExit(status), callers=callers, exits=bool(status))

    def _recent_failure(self) -> dict[str, Any] | None:
        """The last failure, unless the rank has carried on from it."""
        writer, (failure, count) = self._recorder.writer, self._latest or (None, 0)
        return failure if writer and 0 <= writer.calls.count - count <= layout.CLEAN_UP_COLLECTIVES else None

    def note_unwinding(self, error: BaseException) -> None:
        """An exception is on its way out of a loop, and no hook has seen it yet."""
        if not isinstance(error, SystemExit):
            self._record(error)
        elif not self._recent_failure():  # It was raised without sys.exit.
            self._record(SystemExit(error.code).with_traceback(error.__traceback__), exits=bool(error.code))

    def _note_kill(self, kill: Function, pid: int, number: int) -> None:
        """Launchers end the other ranks once one has failed, and those deaths are not the cause."""
        if number in (signal.SIGTERM, signal.SIGKILL):
            settings = self._recorder.settings
            _record_end(settings.folder, settings.launch, pid, "kill")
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
        if (error := getattr(sys, "last_value", None)) is not None:
            self.record(error, fatal=True)

    def _record(
        self, error: BaseException, fatal: bool = False, callers: FrameType | None = None, exits: bool = False
    ) -> None:
        recorder = self._recorder
        if self._reported:
            return
        failure = stacks.describe(error, callers)
        if not self._first_seen or self._first_seen[0] != id(error):
            then = {"time": failure["time"], "hook": recorder.current_hook(), "moment": recorder.moment}
            self._first_seen = id(error), then | {"from_peer": recorder.came_from_peer(error)}
        failure |= self._first_seen[1] | {"fatal": fatal, "exits": exits}
        if recorder.writer:
            self._latest = failure, recorder.writer.calls.count
            self._write(failure)
        else:
            process = {"rank": rank_from_environment(), "host": socket.gethostname(), "pid": os.getpid()}
            append_end(recorder.settings.folder, recorder.settings.launch, "failure", **failure, **process)
        self._reported = fatal

    def _write(self, failure: dict[str, Any]) -> None:
        writer = self._recorder.writer
        if writer and (failure["fatal"] or not writer.is_full("failure")):
            self._recorder.add("failure", **failure)

    def arm_faulthandler(self) -> None:
        """Dumps stacks without the interpreter's lock: on a fatal signal, and when the launcher asks."""
        previous = self._dump_file
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        self._dump_file = os.open(self._recorder.stem + layout.FAULTHANDLER_SUFFIX, flags, 0o666)
        if previous is not None or not faulthandler.is_enabled():
            faulthandler.enable(self._dump_file)
        # A process that has no handler for SIGURG ignores it, so the launcher can send it to any worker.
        faulthandler.register(signal.SIGURG, self._dump_file, all_threads=False)


def record_exit(folder: str, launch: str, pid: int, status: int | None) -> None:
    _record_end(folder, launch, pid, "exit", status=status)


def _record_end(folder: str, launch: str, pid: int, kind: str, **fields: Any) -> None:
    """Processes that were not ranks are left out."""
    host = socket.gethostname()
    table = os.path.join(folder, layout.TRACE_FOLDER, layout.trace_name(launch, host, pid) + layout.TABLE_SUFFIX)
    if os.path.exists(table):
        append_end(folder, launch, kind, host=host, pid=pid, time=time.time_ns(), **fields)
