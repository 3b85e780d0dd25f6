"""Collects what the ranks print, and what their probes say, in a thread of its own: a full pipe would block a rank."""

from __future__ import annotations

import codecs
import contextlib
import json
import os
import selectors
import shutil
import socket
import tempfile
import threading
from collections import deque
from pathlib import Path

LOG_LIMIT = 16 << 20
_CHUNK = 1 << 16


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


class Output:
    def __init__(self, folder: Path, launch: str) -> None:
        self._folder = folder
        # A socket's path may be only about 100 bytes long.
        self._scratch = tempfile.mkdtemp(prefix="ranktrace-", dir=None if len(tempfile.gettempdir()) < 60 else "/tmp")
        self.socket_path = os.path.join(self._scratch, "probe")
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(self.socket_path)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._socket, selectors.EVENT_READ)
        self._first = Log(folder / f"launch-{launch}.log", shown=True)
        self._logs: dict[str, Log] = {}
        read_end, self.job_pipe = os.pipe()
        self._selector.register(read_end, selectors.EVENT_READ, self._first)
        self.job_pid = 0
        self._shown: deque[str] = deque(maxlen=256)
        self._messages: deque[tuple[str, str]] = deque(maxlen=256)
        self._closing = False
        self._thread = threading.Thread(target=self._pump, name="ranktrace-output", daemon=True)
        self._thread.start()

    def take_text(self) -> str:
        """What rank 0, and the job's launcher, have printed since the last call."""
        return "".join([self._shown.popleft() for _ in range(len(self._shown))])

    def take_messages(self) -> list[tuple[str, str]]:
        return [self._messages.popleft() for _ in range(len(self._messages))]

    def close(self) -> None:
        self._closing = True
        self._thread.join(5)
        for key in list(self._selector.get_map().values()):
            if key.data:
                os.close(key.fd)
        self._selector.close()
        self._socket.close()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _pump(self) -> None:
        while (ready := self._selector.select(0 if self._closing else 0.1)) or not self._closing:
            for key, _ in ready:
                self._copy(key.fd, key.data) if key.data else self._receive()

    def _copy(self, pipe: int, log: Log) -> None:
        data = os.read(pipe, _CHUNK)
        if not data:
            self._selector.unregister(pipe)
            os.close(pipe)
            return
        if log.shown:
            self._shown.append(log.decode(data))
        try:
            log.write(data)
        except OSError as error:
            self._messages.append(("fault", f"{log.path.name} could not be written: {error.strerror}"))

    def _receive(self) -> None:
        data, pipes, _, _ = socket.recv_fds(self._socket, _CHUNK, 1)
        message = json.loads(data)
        if message["is"] != "output":
            self._messages.append((message["is"], message["text"]))
            return
        rank = message["text"]
        if rank not in self._logs:
            path = self._folder / f"rank{rank}.log"
            if message["pid"] == self.job_pid and self._first not in self._logs.values():
                # The job's first process has become a rank, so what it printed until now is that rank's too.
                with contextlib.suppress(OSError):
                    self._first.path.replace(path)
                self._first.path, self._logs[rank] = path, self._first
            else:
                self._logs[rank] = Log(path, shown=rank == "0")
            with contextlib.suppress(OSError):
                path.touch()
        for pipe in pipes:
            os.set_inheritable(pipe, False)
            self._selector.register(pipe, selectors.EVENT_READ, self._logs[rank])
