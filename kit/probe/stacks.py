"""Turns live frames into the stacks that a trace stores."""

from __future__ import annotations

import functools
import itertools
import linecache
import os
import re
import signal
import sys
import time
import tokenize
import traceback
from types import CodeType, FrameType

from ..format import ownership
from ..format.entries import FailureEntry
from ..format.frames import Frame, Stack
from . import structure

_PROBE = os.path.dirname(os.path.abspath(__file__)) + os.sep
_AUTOGRAD = ("/torch/autograd/graph.py", "/torch/autograd/__init__.py")
_DEEPEST = 200
_TRACEBACK_FRAME = re.compile(r'^  File "(.*)", line (\d+), in (.*)$', re.MULTILINE)
own_roots: list[str] = []
_is_users: dict[str, bool] = {}


def adopt(module_name: str) -> None:
    """Count a module's package as the user's, even if it is installed."""
    file = getattr(sys.modules.get(module_name), "__file__", None)
    root = ownership.installed_root(file) if file else "-c" if sys.argv[:1] == ["-c"] else None
    if root and root not in own_roots:
        own_roots.append(root)
        _is_users.clear()
        _frame.cache_clear()


def is_users(code: CodeType) -> bool:
    file = code.co_filename
    if file not in _is_users:
        _is_users[file] = ownership.is_users(file, own_roots)
    return _is_users[file]


def is_probes(code: CodeType) -> bool:
    return code.co_filename.startswith(_PROBE)


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def runs_backward(code: CodeType) -> bool:
    """Whether this is a function of torch's that hands a backward pass to autograd's engine."""
    return code.co_name in ("_engine_run_backward", "backward", "grad") and code.co_filename.endswith(_AUTOGRAD)


def is_in_backward(frame: FrameType) -> bool:
    return runs_backward(frame.f_code)


def outside_probe(frame: FrameType | None) -> FrameType | None:
    while frame and is_probes(frame.f_code):
        frame = frame.f_back
    return frame


def outward(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame:
        frames.append(frame)
        frame = frame.f_back
    return frames


def place_id(frame: FrameType) -> int:
    """Identifies an instruction, far more cheaply than its file and line do."""
    return id(frame.f_code) * 65536 + frame.f_lasti


def users_frame(frame: FrameType | None) -> FrameType | None:
    while frame and (_is_users.get(frame.f_code.co_filename) is False or not is_users(frame.f_code)):
        frame = frame.f_back
    return frame


@functools.lru_cache(maxsize=4096)
def _frame(file: str, code: CodeType, line: int | None, instruction: int) -> Frame:
    """`file` is part of the cache's key: code from two files can compare equal."""
    line = line or code.co_firstlineno
    if not is_users(code):
        return Frame(file, line, code.co_name, _library_line(file, line)[:300])
    last = line
    opens_block = linecache.getline(file, line).partition("#")[0].rstrip().endswith(":")
    if not opens_block and hasattr(code, "co_positions"):  # Quote the whole of a call over a few lines.
        position = next(itertools.islice(code.co_positions(), max(instruction, 0) // 2, None), None)
        if position and position[1] and line < position[1] <= line + 6:
            last = position[1]
    source = " ".join(linecache.getline(file, number).strip() for number in range(line, last + 1))
    return Frame(file, line, code.co_name, source[:300], True, *structure.around(file, line))


def _library_line(file: str, line: int) -> str:
    """linecache would keep the whole file, and torch's and Lightning's come to megabytes."""
    try:
        with tokenize.open(file) as lines:
            return next(itertools.islice(lines, line - 1, None), "").strip()
    except (OSError, SyntaxError, ValueError):
        return ""


def stack_of(frames: list[FrameType]) -> Stack:
    """From innermost-first frames to an outermost-first stack, without the probe's own."""
    kept = [frame for frame in frames if not is_probes(frame.f_code)][:_DEEPEST]
    return tuple(_frame(each.f_code.co_filename, each.f_code, each.f_lineno, each.f_lasti) for each in reversed(kept))


def describe(error: BaseException, callers: FrameType | None = None) -> FailureEntry:
    stack = list(stack_of(outward(callers)))
    entry = error.__traceback__
    while entry:
        code = entry.tb_frame.f_code
        if not is_probes(code):
            stack.append(_frame(code.co_filename, code, entry.tb_lineno, entry.tb_lasti))
        entry = entry.tb_next
    try:
        message = str(error)
    except Exception:
        message = ""
    # A data loader raises a worker's error again, with the worker's traceback as text.
    caught, found, original = message.partition("\nOriginal Traceback (most recent call last):\n")
    if found:
        for file, line, function in _TRACEBACK_FRAME.findall(original):
            source = linecache.getline(file, int(line)).strip()
            stack.append(Frame(file, int(line), function, source, ownership.is_users(file, own_roots)))
        last = next(
            (text for text in reversed(original.splitlines()) if text.partition(":")[0].endswith(type(error).__name__)),
            "",
        )
        message = f"{last.partition(': ')[2]} ({caught.rstrip('.')})"
    return FailureEntry(type(error).__name__, message[:2000], tuple(stack[-_DEEPEST:]), time.time_ns())


def came_from_signal_handler(error: BaseException) -> bool:
    """Python runs a handler wherever the main thread happens to be, and what it raises belongs to the script."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    functions = [getattr(each, "func", each) for each in handlers if callable(each)]
    functions += [type(each).__call__ for each in functions]
    codes = {id(each.__code__) for each in functions if hasattr(each, "__code__")}
    return any(id(frame.f_code) in codes for frame, _ in traceback.walk_tb(error.__traceback__))
