"""Works out what a collective was for, from its stack. It runs when a trace is read, so it serves dumps too."""

from __future__ import annotations

import itertools
import re

from ..format.frames import Stack
from ..model.purposes import SCRIPT, SIGNAL, UNKNOWN, Purpose
from . import lightning, pytorch

# Matched against "file:function" of the library frames below the user's innermost. The first rule to match wins.
_RULES = [
    (re.compile(pattern), purpose)
    for pattern, purpose in (*lightning.LOGGING_PURPOSES, *pytorch.PURPOSES, *lightning.PURPOSES)
]


def classify_stack(stack: Stack) -> Purpose:
    if not stack:
        return UNKNOWN
    if lightning.is_in_signal_handler(stack):
        return SIGNAL
    library = itertools.takewhile(lambda frame: not frame.user, reversed(stack))
    calls = [frame.file.replace("\\", "/") + ":" + frame.function for frame in library]
    for pattern, purpose in _RULES:
        if any(map(pattern.search, calls)):
            return purpose
    return next(filter(None, map(lightning.loop_purpose, calls)), SCRIPT)
