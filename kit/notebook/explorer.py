"""A widget that steps through a run's collectives."""

from __future__ import annotations

from typing import Any

from ..diagnose.diagnosis import Diagnosis
from ..errors import RanktraceError


def explore(diagnosis: Diagnosis) -> Any:
    """Step through the collectives, filtered by rank, purpose or key, with every rank's stack side by side."""
    try:
        import ipywidgets  # noqa: F401
    except ImportError as error:
        message = "the explorer needs ipywidgets, which is in ranktrace[notebooks]: pip install ipywidgets"
        raise RanktraceError(message) from error
    from .explorer_widget import Explorer

    return Explorer(diagnosis)
