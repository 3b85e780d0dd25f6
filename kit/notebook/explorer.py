"""A widget that steps through a run's collectives."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..errors import RanktraceError

if TYPE_CHECKING:
    from ..api import Run


def explore(run: Run) -> Any:
    """Step through the collectives, filtered by rank, purpose or key, with every rank's stack side by side."""
    try:
        import ipywidgets  # noqa: F401
    except ImportError as error:
        message = "the explorer needs ipywidgets, from the notebooks extra: pip install 'ranktrace[notebooks]'"
        raise RanktraceError(message) from error
    from .explorer_widget import Explorer

    return Explorer(run)
