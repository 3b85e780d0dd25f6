"""Ends a job's processes, all of them, and only them."""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator

import psutil

_DYING_S = 10.0


def descendants(roots: Iterable[psutil.Process]) -> set[psutil.Process]:
    """One pass over the machine's processes, however many roots there are."""
    children = defaultdict(list)
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            children[process.ppid()].append(process)
    found: set[psutil.Process] = set()
    parents = [root for root in roots if root.is_running()]  # A pid may have been given to a stranger since.
    while parents:
        fresh = children.pop(parents.pop().pid, [])
        found.update(fresh)
        parents += fresh
    return found


def is_alive(process: psutil.Process) -> bool:
    try:
        if not process.is_running():
            return False
        # A process whose main thread has gone shows as a zombie while its other threads are still ending.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False


def kill_all(processes: Iterable[psutil.Process], below: Iterable[psutil.Process] = ()) -> None:
    """Kill `processes`, their descendants and those of `below`, and wait until they have gone.

    They are frozen first: then none can start another, nor record its peers' deaths as a failure of its own.
    """
    frozen: set[psutil.Process] = set()
    fresh, below = set(processes), list(below)
    while True:
        for process in fresh:
            with contextlib.suppress(psutil.Error):
                process.suspend()
        frozen |= fresh
        if not (fresh := descendants([*frozen, *below]) - frozen):
            break
    for process in frozen:
        with contextlib.suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + _DYING_S
    while any(map(is_alive, frozen)) and time.monotonic() < deadline:
        time.sleep(0.002)


@contextlib.contextmanager
def end_descendants() -> Iterator[None]:
    """On leaving, kill the descendants of this process that were started inside the block and still run."""
    earlier = descendants([psutil.Process()])
    try:
        yield
    finally:
        started = descendants([psutil.Process()]) - earlier
        kill_all(started)
        psutil.wait_procs(started, timeout=0)
