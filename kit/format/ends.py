"""Records how a launch's processes ended. Any of them may: each line is one appending write."""

from __future__ import annotations

import contextlib
import os
import socket
import time

from .entries import End, ExitEntry, KillEntry, encode_entry
from .files import ENDS_LIMIT, ENDS_SUFFIX, TABLE_SUFFIX, TRACE_FOLDER, trace_name


def append_end(folder: str, launch: str, entry: End) -> None:
    path = os.path.join(folder, TRACE_FOLDER, launch + ENDS_SUFFIX)
    with contextlib.suppress(OSError), open(path, "ab", buffering=0) as file:
        if file.tell() < ENDS_LIMIT:
            file.write(encode_entry(entry))


def record_exit(folder: str, launch: str, pid: int, status: int | None) -> None:
    if _was_a_rank(folder, launch, pid):
        append_end(folder, launch, ExitEntry(socket.gethostname(), pid, time.time_ns(), status))


def record_kill(folder: str, launch: str, pid: int) -> None:
    if _was_a_rank(folder, launch, pid):
        append_end(folder, launch, KillEntry(socket.gethostname(), pid, time.time_ns()))


def _was_a_rank(folder: str, launch: str, pid: int) -> bool:
    name = trace_name(launch, socket.gethostname(), pid) + TABLE_SUFFIX
    return os.path.exists(os.path.join(folder, TRACE_FOLDER, name))
