"""Collects what the ranks print, and what their probes say, in a thread of its own: a full pipe would block a rank."""

from __future__ import annotations

import codecs
import contextlib
import json
import os
import selectors
import shutil
import socket
import subprocess
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

from ..format.files import LOG_LIMIT
from ..format.settings import ProbeMessage
from .doorbell import Doorbell

_CHUNK = 1 << 16
_LARGEST_PIPE = 1 << 20
# With this many characters not yet shown, the job waits for the display, as it would for a slow terminal.
_BACKLOG = 1 << 20


class Log:
    """A file that, at its limit, becomes `*.earlier.log` and starts again. Bytes are kept as they came."""

    def __init__(self, path: Path, shown: bool) -> None:
        self.path, self.shown = path, shown
        self.decode = codecs.getincrementaldecoder("utf-8")("replace").decode

    def write(self, data: bytes) -> None:
        with open(self.path, "ab") as file:
            file.write(data)
            is_full = file.tell() > LOG_LIMIT
        if is_full:
            self.path.replace(self.path.with_suffix(".earlier.log"))
            self.path.touch()

    def move_to(self, path: Path) -> None:
        """Appends, since an earlier attempt may have written there."""
        before, self.path = self.path, path
        with contextlib.suppress(OSError), open(before, "rb") as source, open(path, "ab") as target:
            shutil.copyfileobj(source, target)
            before.unlink()


class Output:
    def __init__(self, folder: Path, launch: str, wake: Callable[[], None]) -> None:
        self._folder, self._wake = folder, wake
        # A socket's path may be only about 100 bytes long.
        self._scratch = tempfile.mkdtemp(prefix="ranktrace-", dir=None if len(tempfile.gettempdir()) < 60 else "/tmp")
        self.socket_path = os.path.join(self._scratch, "probe")
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(self.socket_path)
        self._socket.setblocking(False)
        self._closing = Doorbell()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._socket, selectors.EVENT_READ)
        self._selector.register(self._closing, selectors.EVENT_READ)
        self._first = Log(folder / f"launch-{launch}.log", shown=True)
        self._logs: dict[str, Log] = {}
        self._pipes: dict[int, Log] = {}
        read_end, self.job_pipe = os.pipe()
        self._listen(read_end, self._first)
        self.job_pid = 0
        self.is_flowing = False  # there was some to take last time, so the taker will soon be back unasked
        self._taken = threading.Condition()  # guards the next four
        self._shown: list[str] = []
        self._backlog = 0
        self._messages: dict[tuple[ProbeMessage, str], None] = {}
        self._is_closed = False
        self._thread = threading.Thread(target=self._pump, name="ranktrace-output", daemon=True)
        self._thread.start()

    def take(self) -> tuple[str, list[tuple[ProbeMessage, str]]]:
        """What rank 0 and the job's launcher have printed since the last call, and what the probes have said."""
        with self._taken:
            self.is_flowing = bool(self._shown)
            taken = "".join(self._shown), list(self._messages)
            self._shown, self._messages, self._backlog = [], {}, 0
            self._taken.notify()
        return taken

    def close(self, job_goes_on: bool = False) -> None:
        with self._taken:
            self._is_closed = True
            self._taken.notify()
        self._closing.ring()
        self._thread.join()
        self._receive()
        for pipe in list(self._pipes):
            for _ in range(_LARGEST_PIPE // _CHUNK):
                if not self._copy(pipe):
                    break
        for pipe, log in self._pipes.items():
            if job_goes_on:
                _hand_over(pipe, log)
            os.close(pipe)
        for each in (self._selector, self._socket, self._closing):
            each.close()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _listen(self, pipe: int, log: Log) -> None:
        os.set_inheritable(pipe, False)
        os.set_blocking(pipe, False)
        self._pipes[pipe] = log
        self._selector.register(pipe, selectors.EVENT_READ)

    def _pump(self) -> None:
        while not self._is_closed:
            for key, _ in self._selector.select():
                if key.fd in self._pipes:
                    self._copy(key.fd)
                else:
                    self._receive()
            with self._taken:
                while self._backlog > _BACKLOG and not self._is_closed:
                    self._wake()
                    self._taken.wait()

    def _copy(self, pipe: int) -> bool:
        """Whether there was anything."""
        try:
            data, log = os.read(pipe, _CHUNK), self._pipes[pipe]
        except BlockingIOError:
            return False
        if not data:
            self._selector.unregister(pipe)
            del self._pipes[pipe]
            os.close(pipe)
            return False
        if log.shown:
            with self._taken:
                self._shown.append(log.decode(data))
                self._backlog += len(data)
                if not self.is_flowing:
                    self._wake()
        try:
            log.write(data)
        except OSError as error:
            self._add_message(ProbeMessage.FAULT, f"{log.path.name} could not be written: {error.strerror}")
        return True

    def _add_message(self, kind: ProbeMessage, text: str) -> None:
        with self._taken:
            if (kind, text) not in self._messages:
                self._messages[kind, text] = None
                self._backlog += len(text)

    def _receive(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                data, pipes, _, _ = socket.recv_fds(self._socket, _CHUNK, 1)
                message = json.loads(data)
                kind, text = ProbeMessage(message["is"]), message["text"]
                if kind is not ProbeMessage.OUTPUT:
                    self._add_message(kind, text)
                if kind is ProbeMessage.BLOCKED:
                    self._wake()
                for pipe in pipes:
                    self._listen(pipe, self._log_of(text, message["pid"]))

    def _log_of(self, rank: str, pid: int) -> Log:
        if rank not in self._logs:
            path = self._folder / f"rank{rank}.log"
            if pid == self.job_pid and self._first not in self._logs.values():
                # The job's first process has become a rank, so what it printed until now is that rank's too.
                self._first.move_to(path)
                self._logs[rank] = self._first
            else:
                self._logs[rank] = Log(path, shown=rank == "0")
            with contextlib.suppress(OSError):
                path.touch()
        return self._logs[rank]


def _hand_over(pipe: int, log: Log) -> None:
    """A process that outlives the launcher would get SIGPIPE for printing to a pipe that nobody reads."""
    os.set_blocking(pipe, True)
    with contextlib.suppress(OSError), open(log.path, "ab") as file:
        subprocess.Popen(["cat"], stdin=pipe, stdout=file, stderr=file, cwd=os.sep, start_new_session=True)
