"""Finds the user's lines that a finding about training cites."""

from __future__ import annotations

import contextlib
import linecache
import math
import re
import sys
import weakref
from collections.abc import Iterable
from types import CodeType
from typing import Any, Generic, TypeVar

from ...format.frames import Frame
from .. import stacks

T = TypeVar("T")
# None of these can be seen as it happens without slowing or changing torch, so the script's text is searched.
UNFREEZES = re.compile(r"requires_grad(\s*=(?!=)(?!\s*False)|_\((?!False))|\.unfreeze\(")
SEEDS = re.compile(r"\b((torch|cuda|random)\.manual_seed(_all)?|seed_everything|set_seed)\(")
SETS_RATE = re.compile(r"""\[["']lr["']\]\s*[-+*/]?=(?!=)""")
_MAKES_TENSOR = re.compile(r"torch\.(randn?|full|ones|zeros|arange|linspace|tensor|normal)\(")
_MOST_FOUND = 3


def users_line() -> Frame | None:
    """The innermost of the user's lines that this thread is in."""
    frame = stacks.users_frame(sys._getframe())
    return stacks.stack_of([frame])[0] if frame else None


def users_files(*objects: Any) -> list[str]:
    """Those on this thread's stack, and those that define the objects' classes."""
    files = [frame.f_code.co_filename for frame in stacks.outward(sys._getframe()) if stacks.is_users(frame.f_code)]
    methods = (method for each in objects for method in vars(type(each)).values())
    return list(dict.fromkeys(files + [code.co_filename for code in map(_users_code, methods) if code]))


def definition(owner: Any, *methods: str) -> Frame | None:
    """The first line of the first of these methods that the user wrote."""
    code = next(filter(None, (_users_code(getattr(type(owner), name, None)) for name in methods)), None)
    return _line(code.co_filename, code.co_firstlineno, code.co_name) if code else None


def search(files: Iterable[str], pattern: re.Pattern[str]) -> list[Frame]:
    """Lines of the functions that are running come first, the shortest function's before a whole script's."""
    running = [frame.f_code for frame in stacks.outward(sys._getframe()) if stacks.is_users(frame.f_code)]
    spans = [(code.co_filename, [line for *_, line in code.co_lines() if line]) for code in running]

    def distance(found: Frame) -> float:
        holding = (own for file, own in spans if file == found.file and found.line in own)
        return min((max(own) - min(own) for own in holding), default=math.inf)

    found = [
        _line(file, number, "")
        for file in files
        for number, text in enumerate(linecache.getlines(file), 1)
        if pattern.search(text.partition("#")[0])
    ]
    return sorted(found, key=distance)[:_MOST_FOUND]


def making_tensors() -> list[Frame]:
    """The lines of the running loop, before the one that it is at, that make up a tensor."""
    for frame in stacks.outward(sys._getframe()):
        if stacks.is_users(frame.f_code) and (line := stacks.stack_of([frame])[0]).loops:
            in_loop = (_line(line.file, number, "") for number in range(line.loops[-1], line.line + 1))
            return [each for each in (line, *in_loop) if _MAKES_TENSOR.search(each.source)][:1]
    return []


def _users_code(function: Any) -> CodeType | None:
    code = getattr(function, "__code__", None) if callable(function) else None
    return code if isinstance(code, CodeType) and stacks.is_users(code) else None


def _line(file: str, number: int, function: str) -> Frame:
    return Frame(file, number, function, linecache.getline(file, number).strip()[:300], user=True)


class ByIdentity(Generic[T]):
    """Notes about the script's objects, which neither keep them alive nor call their own hash."""

    def __init__(self) -> None:
        self._notes: dict[int, tuple[weakref.ref, T]] = {}

    def get(self, owner: Any) -> T | None:
        known = self._notes.get(id(owner))
        return known[1] if known else None

    def set(self, owner: Any, note: T) -> None:
        """Nothing is noted about an object that allows no weak reference, such as a list."""
        notes, identity = self._notes, id(owner)
        with contextlib.suppress(TypeError):
            notes[identity] = weakref.ref(owner, lambda _: notes.pop(identity, None)), note
