"""Reads the stacks that faulthandler prints. The probe and the launcher both get other threads' stacks that way."""

from __future__ import annotations

import re
from typing import NamedTuple

# faulthandler prints no more of a stack than this, and no more threads.
MOST_FRAMES = MOST_THREADS = 100
_FRAME = re.compile(r'^  File "(.*)", line (\S+) in (.*)$', re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")


class CodeLine(NamedTuple):
    file: str
    line: int
    function: str


def parse_stack(text: str) -> list[CodeLine]:
    """One thread's frames, innermost first."""
    return [
        CodeLine(_unescaped(file), int(line) if line.isdecimal() else 0, _unescaped(function))
        for file, line, function in _FRAME.findall(text)
    ]


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda code: chr(int(code[0][2:], 16)), text)
