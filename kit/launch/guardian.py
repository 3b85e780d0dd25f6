"""A small process between the launcher and the job. It ends the job when the launcher ends, even by SIGKILL.

It has a session of its own, so a signal to the launcher's group misses it. On Linux it adopts the job's orphans, so
none can slip away, not even those that torchrun puts in sessions of their own.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil

from ..errors import RanktraceError
from ..format.ends import append_end, record_exit
from ..format.entries import AbandonedEntry
from ..format.settings import PIPE_VARIABLE, Settings
from .processes import descendants, is_alive, kill_all

_PR_SET_CHILD_SUBREAPER = 36
_START = "import sys; sys.path[0] = sys.argv[1]; from kit.launch.guardian import main; main(*map(int, sys.argv[2:]))"


class Guardian:
    """The launcher's handle on the guardian and the job under it."""

    def __init__(
        self, command: list[str], cwd: Path, environment: dict[str, str], output: int, settings: Settings
    ) -> None:
        self.status: int | None = None
        self.is_empty = False
        self._line, theirs = socket.socketpair()
        self._received = b""
        with theirs:
            self.process = start_guardian(theirs.fileno(), output)
        self.job: psutil.Process | None = None
        self.pid = 0
        environment = {**environment, PIPE_VARIABLE: f":{os.fstat(output).st_ino}"}
        order = {"command": command, "cwd": str(cwd), "env": environment, "settings": settings}
        self._line.sendall(json.dumps(order).encode() + b"\n")

    def poll(self, wait_s: float) -> None:
        if not select.select([self._line], [], [], wait_s)[0]:
            return
        data = b""
        with contextlib.suppress(ConnectionError):
            data = self._line.recv(65536)
        if not data:
            raise RanktraceError("the process that guards the job has died, so the job was ended")
        *lines, self._received = (self._received + data).split(b"\n")
        for message in map(json.loads, lines):
            if "error" in message:
                raise RanktraceError(message["error"])
            if "pid" in message:
                self.pid = message["pid"]
                with contextlib.suppress(psutil.Error):
                    self.job = psutil.Process(self.pid)
            self.status = message.get("status", self.status)
            self.is_empty |= "empty" in message

    def signal_job(self, number: int) -> None:
        if self.pid and self.status is None:
            with contextlib.suppress(OSError):
                os.killpg(self.pid, number)

    def end_job(self, ranks: list[psutil.Process]) -> None:
        """`ranks` and the job's first process matter only if the guardian itself was killed."""
        known = [*ranks, *filter(None, [self.job])]
        kill_all({*known, *descendants([self.process, *known])})
        with self._line, contextlib.suppress(OSError):
            self._line.sendall(b"done\n")
        with contextlib.suppress(psutil.TimeoutExpired):
            self.process.wait(15)


def start_guardian(line: int, output: int) -> psutil.Process:
    command = [sys.executable, "-c", _START, str(Path(__file__).parents[2]), str(line), str(output)]
    return psutil.Popen(command, pass_fds=[line, output], start_new_session=True)


def start_job(command: list[str], cwd: str, environment: dict[str, str], output: int) -> Any:
    return subprocess.Popen(command, cwd=cwd, env=environment, stdout=output, stderr=output, start_new_session=True)


def main(descriptor: int, output: int) -> None:
    launcher = os.getppid()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)  # A handler, since the job would inherit SIG_IGN.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    line = socket.socket(fileno=descriptor)
    request = line.makefile("rb", buffering=0).readline()
    if not request.endswith(b"\n"):
        return
    order = json.loads(request)
    settings = Settings(*order["settings"])

    def tell(**message: Any) -> None:
        with contextlib.suppress(OSError):
            line.sendall(json.dumps(message).encode() + b"\n")

    try:
        job = start_job(order["command"], order["cwd"], order["env"], output)
    except (OSError, ValueError) as error:
        tell(error=f"cannot start {order['command'][0]}: {getattr(error, 'strerror', error)}")
        return
    os.close(output)
    tell(pid=job.pid)

    seen: set[psutil.Process] = set()
    is_empty = False
    while not select.select([line], [], [], 0.1)[0] and os.getppid() == launcher:
        if sys.platform != "linux":  # Orphans go elsewhere, so they must be remembered.
            seen = set(filter(is_alive, seen)) | descendants([psutil.Process()])
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                status = os.waitstatus_to_exitcode(ended[1])
                record_exit(settings.folder, settings.launch, ended[0], status)
                if ended[0] == job.pid:
                    job.returncode = status
                    tell(status=status)
        except ChildProcessError:
            if not is_empty and not seen:
                is_empty = True
                tell(empty=True)

    abandoned = True
    with contextlib.suppress(OSError):
        abandoned = not line.recv(16, socket.MSG_DONTWAIT)
    if abandoned:
        append_end(settings.folder, settings.launch, AbandonedEntry(time.time_ns()))
    kill_all(seen | descendants([psutil.Process()]))
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    if abandoned:
        _finish_for_launcher(settings)


def _finish_for_launcher(settings: Settings) -> None:
    from ..frameworks.purposes import classify_stack
    from ..sources.paths import read_folder
    from .folder import write_verdict

    shutil.rmtree(os.path.dirname(settings.socket), ignore_errors=True)
    with contextlib.suppress(RanktraceError, OSError):
        write_verdict(Path(settings.folder), read_folder(Path(settings.folder), classify_stack))
