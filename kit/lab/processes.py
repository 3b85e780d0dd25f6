"""Makes sure that an interrupt or a failure leaves no process behind."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil


@contextmanager
def end_descendants() -> Iterator[None]:
    """On leaving, kill the descendants of this process that were started inside the block and still run."""
    earlier = set(psutil.Process().children(recursive=True))
    try:
        yield
    finally:
        started = set(psutil.Process().children(recursive=True)) - earlier
        for process in started:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(started, timeout=3)
