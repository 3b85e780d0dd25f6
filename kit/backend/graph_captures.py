"""Keeps the answering thread off the device while a CUDA graph is being captured, since even a query spoils that."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .devices import NotComputedYet

_lock = threading.Lock()
_captures = 0


@contextmanager
def no_capture() -> Iterator[None]:
    """No capture begins inside the block. Raises `NotComputedYet` if one is under way."""
    with _lock:
        if _captures:
            raise NotComputedYet
        yield


def _count(change: int) -> None:
    global _captures
    with _lock:
        _captures = max(_captures + change, 0)


@functools.cache
def watch_captures(graph_class: Any) -> None:
    """torch can tell only whether the calling thread's own stream is being captured."""
    begin, end = graph_class.capture_begin, graph_class.capture_end

    @functools.wraps(begin)
    def capture_begin(*args: Any, **kwargs: Any) -> Any:
        _count(1)
        try:
            return begin(*args, **kwargs)
        except BaseException:
            _count(-1)
            raise

    @functools.wraps(end)
    def capture_end(*args: Any, **kwargs: Any) -> Any:
        try:
            return end(*args, **kwargs)
        finally:
            _count(-1)

    graph_class.capture_begin, graph_class.capture_end = capture_begin, capture_end
