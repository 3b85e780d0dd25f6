"""What the launcher tells the probe, and the socket on which the probe answers."""

from __future__ import annotations

import json
import os
import socket
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from . import files

VARIABLE = "RANKTRACE_PROBE"
PIPE_VARIABLE = "RANKTRACE_PIPE"


class ProbeMessage(str, Enum):
    NOTE = "note"  # an override or a fallback
    FAULT = "fault"  # why the trace will be incomplete
    OUTPUT = "output"  # a rank's number, with the pipe that it prints to
    BLOCKED = "blocked"  # a rank has just become blocked: it wakes the watcher


class Settings(NamedTuple):
    folder: str
    launch: str
    socket: str
    fix: bool = False
    ranks: int | None = None
    device: str = "auto"
    capacity: int = files.RING_CAPACITY

    @classmethod
    def from_environment(cls) -> Settings:
        return cls(**json.loads(os.environ[VARIABLE]))

    def to_environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(self._asdict())}

    def tell(self, kind: ProbeMessage, text: str = "", descriptors: Sequence[int] = ()) -> bool:
        """Send the launcher a message. It fails quietly on a node that has no launcher."""
        message = json.dumps({"is": kind, "text": text[:500], "pid": os.getpid()}).encode()
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as connection:
                connection.settimeout(0 if kind == ProbeMessage.BLOCKED else 2)
                connection.connect(self.socket)
                socket.send_fds(connection, [message], descriptors)
        except OSError:
            return False
        return True

    def route_output(self, rank: int) -> None:
        """Give this rank a pipe of its own. A pipe, because printing to a file would fail on a full disk."""
        owner, _, inherited = os.environ.get(PIPE_VARIABLE, "").partition(":")
        streams = [stream for stream in (1, 2) if _inode(stream) == inherited]
        if owner == str(rank) or not streams:  # Already routed, or redirected by the job itself.
            return
        read_end, write_end = os.pipe()
        if self.tell(ProbeMessage.OUTPUT, str(rank), [read_end]):
            for stream in streams:
                os.dup2(write_end, stream)
            os.environ[PIPE_VARIABLE] = f"{rank}:{_inode(write_end)}"
        os.close(read_end)
        os.close(write_end)


def _inode(descriptor: int) -> str | None:
    try:
        return str(os.fstat(descriptor).st_ino)
    except OSError:
        return None


def rank_from_environment() -> int | None:
    """The rank that this process is about to become, where its launcher has said."""
    rank = os.environ.get("RANK")
    if rank is None and os.environ.get("NODE_RANK", "0") == "0":
        rank = os.environ.get("LOCAL_RANK")
    return int(rank) if rank and rank.isdecimal() else None
