"""Lightning's entry points. They run for every Trainer, so they import nothing unless switched on."""

import os
from typing import Any


def _callbacks() -> list[Any]:
    if os.environ.get("RANKTRACE_FIX") != "1":
        return []
    from .callback import SafeLogging

    return [SafeLogging()]


def lightning_callbacks() -> list[Any]:
    return _callbacks()


def pytorch_lightning_callbacks() -> list[Any]:
    return _callbacks()
