"""A small process between the launcher and the job. It ends the job when the launcher ends, even by SIGKILL.

It has a session of its own, so a signal to the launcher's group misses it. On Linux it adopts the job's orphans, so
none can slip away, not even those that torchrun puts in sessions of their own.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil

from ..errors import RanktraceError
from ..format.ends import append_end, record_exit
from ..format.entries import AbandonedEntry
from ..format.settings import Settings
from .doorbell import Doorbell
from .processes import descendants, is_alive, kill_all
from .signals import PASSED_SIGNALS, Caught

_PR_SET_CHILD_SUBREAPER = 36
_START = "import sys; sys.path[0] = sys.argv[1]; from kit.launch.guardian import main; main(*map(int, sys.argv[2:]))"
# Whoever signals a whole tree goes through it one process at a time, and the launcher may be slow to notice.
_SIGNAL_LATER_S, _SIGNAL_EARLIER_S = 0.1, 10.0


@dataclass(frozen=True)
class JobOrder:
    command: list[str]
    cwd: str
    environment: dict[str, str]
    settings: Settings
    ignored_signals: list[int]


@dataclass
class JobState:
    """The guardian sends it whenever it changes."""

    pid: int = 0
    error: str = ""  # why it could not be started
    status: int | None = None  # of its first process
    is_empty: bool = False
    signalled_alone: int = 0  # the latest signal, if it was for the first process and no other


class Guardian:
    """The launcher's handle on the guardian and the job under it. It sends an order, then signals, then None."""

    def __init__(self, order: JobOrder, output: int) -> None:
        ours, theirs = socket.socketpair()
        self._line = Connection(ours.detach())
        with theirs:
            self.process = start_guardian(theirs.fileno(), output)
        self.state = JobState()
        self._job: psutil.Process | None = None
        self._send(order)

    def fileno(self) -> int:
        return self._line.fileno()

    def _send(self, message: JobOrder | Caught | None) -> None:
        with contextlib.suppress(OSError):
            self._line.send(message)

    def catch_up(self) -> None:
        try:
            while self._line.poll():
                self.state = self._line.recv()
                if self.state.error:
                    raise RanktraceError(self.state.error)
        except (EOFError, OSError):
            raise RanktraceError("the process that guards the job has died, so the job was ended") from None
        if self.state.pid and self.state.status is None and not self._job:
            with contextlib.suppress(psutil.Error):
                self._job = psutil.Process(self.state.pid)

    def pass_on(self, caught: Caught) -> None:
        self._send(caught)

    def end_job(self, ranks: list[psutil.Process]) -> None:
        """`ranks` and the job's first process matter only if the guardian itself was killed."""
        if not self.state.is_empty:
            kill_all([*ranks, *filter(None, [self._job])], below=[self.process])

    def dismiss(self) -> None:
        """Whatever is left of the job goes on unguarded."""
        self._send(None)
        with self._line, contextlib.suppress(EOFError, OSError):
            while self._line.poll(15):  # It has written all that it will once the line closes.
                self._line.recv()

    def reap(self) -> None:
        with contextlib.suppress(psutil.TimeoutExpired):
            self.process.wait(15)


def start_guardian(line: int, output: int) -> psutil.Process:
    command = [sys.executable, "-c", _START, str(Path(__file__).parents[2]), str(line), str(output)]
    return psutil.Popen(command, pass_fds=[line, output], start_new_session=True)


def start_job(command: list[str], cwd: str, environment: dict[str, str], output: int) -> Any:
    return subprocess.Popen(command, cwd=cwd, env=environment, stdout=output, stderr=output, start_new_session=True)


def main(descriptor: int, output: int) -> None:
    launcher = os.getppid()
    _catch(PASSED_SIGNALS)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    line = Connection(descriptor)
    try:
        order: JobOrder = line.recv()
    except (EOFError, OSError):
        return
    for number in order.ignored_signals:
        signal.signal(number, signal.SIG_IGN)
    try:
        job = start_job(order.command, order.cwd, order.environment, output)
    except (OSError, ValueError) as error:
        line.send(JobState(error=f"cannot start {order.command[0]}: {getattr(error, 'strerror', error)}"))
        return
    os.close(output)
    guard = _Guard(line, job, order.settings)
    if not guard.until_dismissed(launcher):
        guard.finish_for_launcher()
    line.close()


def _catch(numbers: tuple[int, ...]) -> None:
    for number in numbers:
        signal.signal(number, lambda *_: None)  # A handler, since the job would inherit SIG_IGN.


class _Guard:
    """The guardian's own side."""

    def __init__(self, line: Connection, job: Any, settings: Settings) -> None:
        self._line, self._job, self._settings = line, job, settings
        self._state = JobState(job.pid)
        self._seen: set[psutil.Process] = set()
        self._received: dict[int, float] = {}  # signals, and when
        self._doorbell = Doorbell()
        signal.set_wakeup_fd(self._doorbell.outside.fileno(), warn_on_full_buffer=False)
        _catch((*PASSED_SIGNALS, signal.SIGCHLD))

    def until_dismissed(self, launcher: int) -> bool:
        """False if the launcher has gone without a word."""
        self._tell()
        while os.getppid() == launcher:
            if sys.platform != "linux":  # Orphans go elsewhere, so they must be remembered.
                self._seen = set(filter(is_alive, self._seen)) | descendants([psutil.Process()])
            self._reap()
            ready = wait([self._line, self._doorbell.fileno()], 1.0 if sys.platform == "linux" else 0.1)
            self._note_signals()
            if self._line in ready:
                try:
                    caught = self._line.recv()
                except (EOFError, OSError):
                    return False
                if caught is None:
                    self._reap()
                    return True
                self._pass_on(caught)
        return False

    def _tell(self) -> None:
        with contextlib.suppress(OSError):
            self._line.send(self._state)

    def _reap(self) -> None:
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                status = os.waitstatus_to_exitcode(ended[1])
                record_exit(self._settings.folder, self._settings.launch, ended[0], status)
                if ended[0] == self._job.pid:
                    self._job.returncode = self._state.status = status
                    self._tell()
        except ChildProcessError:
            if not self._state.is_empty and not self._seen:
                self._state.is_empty = True
                self._tell()

    def _note_signals(self) -> None:
        self._received |= dict.fromkeys(self._doorbell.answer(), time.monotonic())

    def _was_signalled_too(self, number: int) -> bool:
        if number not in self._received:
            time.sleep(_SIGNAL_LATER_S)
            self._note_signals()
        return number in self._received and time.monotonic() - self._received.pop(number) < _SIGNAL_EARLIER_S

    def _pass_on(self, caught: Caught) -> None:
        has_it_already = self._was_signalled_too(caught.number)
        self._state.signalled_alone = 0 if has_it_already or caught.to_group else caught.number
        self._tell()
        if has_it_already:
            return
        with contextlib.suppress(OSError, psutil.Error):
            if self._state.status is not None:  # What outlives the first process stands in for it.
                for orphan in psutil.Process().children():
                    orphan.send_signal(caught.number)
            elif caught.to_group:
                os.killpg(self._job.pid, caught.number)
            else:
                os.kill(self._job.pid, caught.number)

    def finish_for_launcher(self) -> None:
        settings = self._settings
        append_end(settings.folder, settings.launch, AbandonedEntry(time.time_ns()))
        kill_all(self._seen, below=[psutil.Process()])
        self._reap()
        shutil.rmtree(os.path.dirname(settings.socket), ignore_errors=True)

        from ..diagnose.diagnosis import Diagnosis
        from .folder import write_verdict

        with contextlib.suppress(RanktraceError, OSError):
            write_verdict(Path(settings.folder), Diagnosis.of(settings.folder).verdict)
