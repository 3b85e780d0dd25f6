"""A line of code, as the run folder stores it."""

from __future__ import annotations

from typing import NamedTuple


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    source: str = ""
    user: bool = False
    # For the user's frames: the loops around the line, outermost first, and the ifs and returns that can skip it.
    loops: tuple[int, ...] = ()
    branches: tuple[int, ...] = ()


Stack = tuple[Frame, ...]  # outermost frame first
