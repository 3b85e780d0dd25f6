"""Follows work on a GPU by asking, never by waiting: the probe adds no synchronization."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from ..blame import is_device_fault
from ..in_flight import Question
from ..patching import Function, wrap

# A query from any thread would spoil a CUDA graph that is being captured.
_capture_lock = threading.RLock()
_captures = 0
# Called with a fault of the device that one of the probe's own calls has met. The script meets it again by itself.
on_fault: list[Callable[[BaseException], None]] = []


def capturing() -> bool:
    return _captures > 0


def ask(index: int | None, question: Callable[[], bool]) -> bool | None:
    """True if the answer is yes, and None if it is no or cannot be had now."""
    try:
        with _capture_lock:
            if _captures:
                return None
            with torch.cuda.device(index):  # A thread that has chosen no device would make a context on the first.
                return question() or None
    except RuntimeError as error:
        note_fault(error)
        return None


def marker(stream: Any) -> Question:
    """A function that returns True once the stream has got to where the host is now."""
    event = torch.cuda.Event()
    try:
        event.record(stream)
    except RuntimeError as error:
        note_fault(error)
        return lambda: None
    return functools.partial(ask, stream.device.index, event.query)


def note_fault(error: RuntimeError) -> None:
    if is_device_fault(error):
        for callback in on_fault:
            callback(error)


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
