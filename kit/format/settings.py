"""What the launcher tells the probe, and the sockets on which the probe answers."""

from __future__ import annotations

import contextlib
import io
import json
import os
import socket
import sys
import termios
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from . import files
from .channels import channel_id, open_channel

VARIABLE = "RANKTRACE_PROBE"
# "RANK:ID:ID": whose channels this process has inherited, and the channel of each of the job's streams.
CHANNELS_VARIABLE = "RANKTRACE_CHANNELS"


class ProbeMessage(str, Enum):
    NOTE = "note"  # an override or a fallback
    FAULT = "fault"  # why the trace will be incomplete
    FLUSHED = "flushed"  # a rank has written out what it had printed, as it was asked to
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

    def stream_socket(self, stream: int) -> str:
        """Where a rank hands in its channel. The job has one stream, or two if stdout and stderr go separate ways."""
        return f"{self.socket}.{stream}"

    @property
    def flush_request(self) -> str:
        """A file that the launcher makes when it is about to kill the ranks."""
        return f"{self.socket}.flush"

    def tell(self, kind: ProbeMessage, text: str = "") -> bool:
        """Send the launcher a message. It fails quietly on a node that has no launcher."""
        return _send(self.socket, {"is": kind, "text": text[:500]}, timeout=0 if kind == ProbeMessage.BLOCKED else 2)

    def route_output(self, rank: int) -> None:
        """Give this rank channels of its own. What the job has redirected by itself is left alone."""
        owner, *channels = os.environ.get(CHANNELS_VARIABLE, "").split(":")
        if owner == str(rank) or not channels:
            return
        for stream, inherited in enumerate(channels):
            if descriptors := [descriptor for descriptor in (1, 2) if channel_id(descriptor) == inherited]:
                with contextlib.suppress(OSError, termios.error):  # It goes on printing to the inherited one.
                    channels[stream] = self._replace_channel(rank, stream, descriptors)
        os.environ[CHANNELS_VARIABLE] = ":".join([str(rank), *channels])

    def _replace_channel(self, rank: int, stream: int, descriptors: list[int]) -> str:
        read_end, write_end = open_channel(like=descriptors[0])
        try:
            if _send(self.stream_socket(stream), {"rank": rank}, timeout=2, descriptors=[read_end]):
                for descriptor in descriptors:
                    os.dup2(write_end, descriptor)
        finally:
            os.close(read_end)
            os.close(write_end)
        return channel_id(descriptors[0])

    def flush_output_if_asked(self) -> None:
        """What is still in Python's buffers would die with the rank."""
        if not os.access(self.flush_request, os.F_OK):
            return
        for stream in (sys.__stdout__, sys.stdout, sys.__stderr__, sys.stderr):
            # The flush of any other type may be the script's own code.
            if type(stream) is io.TextIOWrapper and type(stream.buffer) is io.BufferedWriter:
                with contextlib.suppress(OSError, ValueError):
                    stream.flush()
        self.tell(ProbeMessage.FLUSHED)


def _send(path: str, message: dict[str, object], timeout: float, descriptors: Sequence[int] = ()) -> bool:
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as connection:
            connection.settimeout(timeout)
            connection.connect(path)
            socket.send_fds(connection, [json.dumps({**message, "pid": os.getpid()}).encode()], descriptors)
    except OSError:
        return False
    return True


def rank_from_environment() -> int | None:
    """The rank that this process is about to become, where its launcher has said."""
    rank = os.environ.get("RANK")
    if rank is None and os.environ.get("NODE_RANK", "0") == "0":
        rank = os.environ.get("LOCAL_RANK")
    return int(rank) if rank and rank.isdecimal() else None
