"""Turns live frames into the rows that a trace stores: the fields of `model.Frame`."""

from __future__ import annotations

import ast
import functools
import itertools
import linecache
import os
import sys
import time
import warnings
from types import CodeType, FrameType
from typing import Any

from ..trace import ownership

Row = tuple[str, int, str, str, bool, tuple[int, ...]]

_PROBE = os.path.dirname(os.path.abspath(__file__)) + os.sep
_DEEPEST = 200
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
    while frame and not is_users(frame.f_code):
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
    loops = tuple(first for first, end in _loops_in(code.co_filename) if first <= line <= end) if users else ()
    return code.co_filename, line, code.co_name, source[:300], users, loops


@functools.cache
def _loops_in(file: str) -> list[tuple[int, int]]:
    """The first and last line of each loop, by which a diagnosis tells whether a rank has left one."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
    except (SyntaxError, ValueError, RecursionError):
        return []
    return sorted((node.lineno, node.end_lineno or 0) for node in nodes if isinstance(node, ast.For | ast.While))


def rows(frames: list[FrameType]) -> list[Row]:
    """From innermost-first frames to outermost-first rows, without the probe's own."""
    kept = [frame for frame in frames if not frame.f_code.co_filename.startswith(_PROBE)][:_DEEPEST]
    return [row(frame.f_code, frame.f_lineno, frame.f_lasti) for frame in reversed(kept)]


def describe(error: BaseException, callers: FrameType | None = None) -> dict[str, Any]:
    stack = rows(outward(callers))
    traceback = error.__traceback__
    while traceback:
        code = traceback.tb_frame.f_code
        if not code.co_filename.startswith(_PROBE):
            stack.append(row(code, traceback.tb_lineno, traceback.tb_lasti))
        traceback = traceback.tb_next
    try:
        message = str(error)[:2000]
    except Exception:
        message = ""
    return {"kind": type(error).__name__, "message": message, "stack": stack[-_DEEPEST:], "time": time.time_ns()}
