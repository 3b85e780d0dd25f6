"""Turns live frames into the rows that a trace stores: the fields of `model.Frame`."""

from __future__ import annotations

import itertools
import linecache
import os
import re
import signal
import sys
import time
import traceback
from types import CodeType, FrameType
from typing import Any

from ..format import ownership
from . import structure

Row = tuple[str, int, str, str, bool, tuple[int, ...], tuple[int, ...]]

_PROBE = os.path.dirname(os.path.abspath(__file__)) + os.sep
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


def is_users(code: CodeType) -> bool:
    file = code.co_filename
    if file not in _is_users:
        _is_users[file] = ownership.is_users(file, own_roots)
    return _is_users[file]


def is_probes(code: CodeType) -> bool:
    return code.co_filename.startswith(_PROBE)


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


def row(code: CodeType, line: int | None, instruction: int) -> Row:
    line = line or code.co_firstlineno
    users = is_users(code)
    last = line
    opens_block = linecache.getline(code.co_filename, line).partition("#")[0].rstrip().endswith(":")
    if users and not opens_block and hasattr(code, "co_positions"):  # Quote the whole of a call over a few lines.
        position = next(itertools.islice(code.co_positions(), max(instruction, 0) // 2, None), None)
        if position and position[1] and line < position[1] <= line + 6:
            last = position[1]
    source = " ".join(linecache.getline(code.co_filename, number).strip() for number in range(line, last + 1))
    loops, branches = structure.around(code.co_filename, line) if users else ((), ())
    return code.co_filename, line, code.co_name, source[:300], users, loops, branches


def rows(frames: list[FrameType]) -> list[Row]:
    """From innermost-first frames to outermost-first rows, without the probe's own."""
    kept = [frame for frame in frames if not is_probes(frame.f_code)][:_DEEPEST]
    return [row(frame.f_code, frame.f_lineno, frame.f_lasti) for frame in reversed(kept)]


def describe(error: BaseException, callers: FrameType | None = None) -> dict[str, Any]:
    stack = rows(outward(callers))
    entry = error.__traceback__
    while entry:
        code = entry.tb_frame.f_code
        if not is_probes(code):
            stack.append(row(code, entry.tb_lineno, entry.tb_lasti))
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
            stack.append((file, int(line), function, source, ownership.is_users(file, own_roots), (), ()))
        last = next(
            (text for text in reversed(original.splitlines()) if text.partition(":")[0].endswith(type(error).__name__)),
            "",
        )
        message = f"{last.partition(': ')[2]} ({caught.rstrip('.')})"
    return {"kind": type(error).__name__, "message": message[:2000], "stack": stack[-_DEEPEST:], "time": time.time_ns()}


def came_from_signal_handler(error: BaseException) -> bool:
    """Python runs a handler wherever the main thread happens to be, and what it raises belongs to the script."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    functions = [getattr(each, "func", each) for each in handlers if callable(each)]
    functions += [type(each).__call__ for each in functions]
    codes = {id(each.__code__) for each in functions if hasattr(each, "__code__")}
    return any(id(frame.f_code) in codes for frame, _ in traceback.walk_tb(error.__traceback__))
