"""Ends a job's processes, all of them, and only them."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable

import psutil


def descendants(roots: Iterable[psutil.Process]) -> set[psutil.Process]:
    found: set[psutil.Process] = set()
    for root in roots:
        if root not in found:
            with contextlib.suppress(psutil.Error):
                found.update(root.children(recursive=True))
    return found


def is_alive(process: psutil.Process) -> bool:
    try:
        if not process.is_running():
            return False
        # A process whose main thread has gone shows as a zombie while its other threads are still ending.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False


def kill_all(processes: Iterable[psutil.Process], deadline_s: float = 10) -> None:
    """Freeze first: then none can start another, nor record its peers' deaths as a failure of its own."""
    frozen: set[psutil.Process] = set()
    fresh = set(processes)
    while fresh:
        for process in fresh:
            with contextlib.suppress(psutil.Error):
                process.suspend()
        frozen |= fresh
        fresh = descendants(frozen) - frozen
    for process in frozen:
        with contextlib.suppress(psutil.Error):
            process.kill()
    end = time.monotonic() + deadline_s
    while any(map(is_alive, frozen)) and time.monotonic() < end:
        time.sleep(0.01)
