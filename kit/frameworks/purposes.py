"""Looks stacks and errors up in the frameworks' tables. It runs when a trace is read, so it serves dumps too."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable

from ..format.frames import Frame, Stack
from ..model.collective import Failure
from ..model.purposes import SCRIPT, SIGNAL, UNKNOWN, Purpose
from ..model.trace import Trace
from . import accelerate, checkpoint, fsdp, hugging_face, lightning, pipelining, pytorch
from .cures import Cures

# Matched against the "file:function" of library frames. The first rule to match wins.
_RULES = [
    (re.compile(pattern), purpose)
    for pattern, purpose in (
        *lightning.LOGGING_PURPOSES,
        *pytorch.SET_UP_PURPOSES,
        *checkpoint.PURPOSES,
        *fsdp.PURPOSES,
        *pytorch.PURPOSES,
        *pipelining.PURPOSES,
        *hugging_face.PURPOSES,
        *accelerate.PURPOSES,
        *lightning.PURPOSES,
        *pytorch.TENSOR_PURPOSES,
    )
]
_ERRORS = (*pipelining.ERRORS, *fsdp.ERRORS, *lightning.ERRORS, *pytorch.ERRORS)
# A framework comes before those that it is built on.
_CURES = (hugging_face.CURES, lightning.CURES, lightning.FABRIC_CURES, accelerate.CURES)


def _call(frame: Frame) -> str:
    return frame.file.replace("\\", "/") + ":" + frame.function


def classify_stack(stack: Stack) -> Purpose:
    """What a collective was for, by the library frames below the user's innermost."""
    if not stack:
        return UNKNOWN
    if lightning.is_in_signal_handler(stack):
        return SIGNAL
    calls = [_call(frame) for frame in itertools.takewhile(lambda frame: not frame.user, reversed(stack))]
    for pattern, purpose in _RULES:
        if any(map(pattern.search, calls)):
            return purpose
    return next(filter(None, map(lightning.loop_purpose, calls)), SCRIPT)


def outermost_call(frames: Iterable[Frame]) -> Purpose | None:
    """The first call into a framework that every rank must make: what the script asked for, whatever that led to."""
    for call in (_call(frame) for frame in frames if not frame.user):
        purpose = next((purpose for pattern, purpose in _RULES if pattern.search(call)), None)
        if purpose and purpose.cure:
            return purpose
    return None


def cures_for(trace: Trace) -> Cures:
    """The cures of the framework through which the rank issued its collectives."""
    files = {_call(frame) for site in trace.sites for frame in site.stack if not frame.user}
    return next((cures for cures in _CURES if any(re.search(cures.marker, each) for each in files)), pytorch.CURES)


def cure_for_error(failure: Failure, cures: Cures) -> str:
    text = "\n".join([*map(_call, failure.stack[-1:]), f"{failure.kind}: {failure.message}"])
    return next((cure.format(unwrap=cures.unwrap) for pattern, cure in _ERRORS if re.search(pattern, text)), "")
