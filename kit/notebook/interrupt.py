"""Keeps Ctrl-C during a demo from being reported as a failure of the kernel."""

from __future__ import annotations

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn


@contextmanager
def silence_logs_on_interrupt() -> Iterator[None]:
    """Ctrl-C inside the block turns logging off for good, so the program should end with it.

    An interrupt abandons nbclient's tasks. They then log the kernel's shutdown as a failure, some only at exit.
    """

    def interrupt(*_: object) -> NoReturn:
        logging.disable()
        raise KeyboardInterrupt

    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
