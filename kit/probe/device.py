"""Follows work on a GPU by asking, never by waiting: the probe adds no synchronization."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from .patching import Function, wrap

# A query from any thread would spoil a CUDA graph that is being captured.
_capture_lock = threading.Lock()
_captures = 0


def capturing() -> bool:
    return _captures > 0


def ask(question: Callable[[], bool | None]) -> bool | None:
    """The answer, or None while it is not safe to ask."""
    with _capture_lock:
        return None if _captures else question()


def marker(device: Any = None) -> Callable[[], bool | None]:
    """A function that gives True once the current stream has got to where the host is now, and None before."""
    event = torch.cuda.Event()
    event.record(torch.cuda.current_stream(device))
    return lambda: ask(event.query) or None


@functools.cache
def watch_captures() -> None:
    def count(change: int) -> None:
        global _captures
        with _capture_lock:
            _captures += change

    @wrap(torch.cuda.CUDAGraph, "capture_begin")
    def _begin(original: Function, *args: Any, **kwargs: Any) -> Any:
        count(1)
        try:
            return original(*args, **kwargs)
        except BaseException:
            count(-1)
            raise

    @wrap(torch.cuda.CUDAGraph, "capture_end")
    def _end(original: Function, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            count(-1)
