"""Where a launch's processes write when the run folder is on a network: a private folder on their own node.

A network file system can block a writer for ever, and kills one that has mapped a file when a quota runs out. So only
a copier process touches it. Whoever writes to a spool holds a connection to its copier, and the first to come starts
it. When a connection ends the copier copies, and after the last it removes the spool.
"""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import functools
import os
import socket
import stat
import sys
import time
import zlib
from collections.abc import Iterator

from . import files
from .mounts import is_local

# Not TMPDIR: it may differ between a launch's processes, and on a cluster it is often on the network too.
_PLACES = ("/tmp", "/dev/shm")
_SOCKET = "copier"
_LOCK_S, _EXIT_S = 10.0, 2.0
# The shell ends at once, so the copier is no child of the script's. A scheduler signals every process of a job.
_DETACH = 'trap "" HUP INT QUIT TERM USR1 USR2 ALRM XCPU; "$@" &'
_START = "import sys; sys.path[0] = sys.argv[1]; from kit.format.copier import main; main(*sys.argv[2:])"


class Spool:
    def __init__(self, folder: str, launch: str, path: str) -> None:
        self.folder, self.launch, self.path = folder, launch, path

    @classmethod
    def of(cls, folder: str, launch: str) -> Spool | None:
        """None if the run folder is local to this node."""
        if not (place := _place_for(folder)):
            return None
        where = zlib.crc32(os.fsencode(f"{socket.gethostname()}:{os.path.abspath(folder)}"))
        return cls(folder, launch, os.path.join(place, f"ranktrace-{launch}-{where:08x}"))

    def exists(self) -> bool:
        """Another user may have taken the name."""
        try:
            status = os.lstat(self.path)
        except FileNotFoundError:
            return False
        return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Makes the spool if there is none. Nothing that may wait for the network is done under this lock."""
        deadline = time.monotonic() + _LOCK_S
        while time.monotonic() < deadline:
            with contextlib.suppress(FileExistsError):
                os.mkdir(self.path, 0o700)
            try:
                lock = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            except FileNotFoundError:  # Its last copier has just removed it.
                continue
            try:
                if self._take(lock):
                    yield
                    return
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # Closing would not do, if another thread has forked.
                os.close(lock)
            time.sleep(0.005)
        raise TimeoutError(f"{self.path} stays locked")

    def _take(self, lock: int) -> bool:
        if os.fstat(lock).st_uid != os.geteuid():
            raise PermissionError(f"{self.path} is another user's")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return os.path.samestat(os.fstat(lock), os.lstat(self.path))
        except (BlockingIOError, FileNotFoundError):
            return False

    def connect(self) -> socket.socket:
        """The spool lasts at least until this is closed. It never waits for the copier."""
        address = os.path.join(self.path, _SOCKET)
        with self.locked():
            try:
                return _connected(address)
            except (FileNotFoundError, ConnectionRefusedError):
                self._start_copier(address)
                return _connected(address)

    def _start_copier(self, address: str) -> None:
        import subprocess

        with contextlib.suppress(FileNotFoundError):
            os.remove(address)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address)
            listener.listen(socket.SOMAXCONN)
            root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
            # Without `site`, it has no probe.
            copier = [sys.executable, "-S", "-c", _START, root, self.folder, self.launch, self.path]
            subprocess.run(
                ["/bin/sh", "-c", _DETACH, "ranktrace", *copier, str(listener.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                cwd="/",
                env={name: value for name, value in os.environ.items() if not name.startswith("RANKTRACE_")},
                start_new_session=True,
            )

    def wait_for_copy(self, seconds: float) -> str:
        """Returns what kept the copier from bringing the run folder up to date, if anything did."""
        try:
            if not self.exists():
                return ""
            with self.connect() as connection:
                connection.shutdown(socket.SHUT_WR)
                connection.settimeout(seconds)
                return connection.recv(1024).decode(errors="replace")
        except OSError as error:
            return error.strerror or str(error)

    def hold_until_exit(self, has_launcher: bool) -> None:
        connection, pid = self.connect(), os.getpid()

        @atexit.register
        def _() -> None:
            connection.close()
            # A scheduler kills whatever outlives a node's tasks, the copier too.
            if not has_launcher and os.getpid() == pid:
                self.wait_for_copy(_EXIT_S)


def _connected(address: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.setblocking(False)
    try:
        connection.connect(address)
    except BlockingIOError:  # The queue is full, so there is a copier, and it is held up.
        pass
    except OSError:
        connection.close()
        raise
    return connection


@functools.lru_cache(maxsize=64)
def _place_for(folder: str) -> str | None:
    if is_local(folder):
        return None
    return next((place for place in _PLACES if is_local(place) and os.access(place, os.W_OK)), _PLACES[0])


def trace_folder(folder: str, launch: str) -> str:
    """Where this node's processes write their traces."""
    spool = Spool.of(folder, launch)
    return spool.path if spool else os.path.join(folder, files.TRACE_FOLDER)
