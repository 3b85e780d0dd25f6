"""Whether a collective finished, as the views draw it. assets/timeline-data.js has the same numbers."""

from __future__ import annotations

from enum import IntEnum

import numpy as np

from ...format.records import State


class Completion(IntEnum):
    FINISHED = 0
    UNFINISHED = 1
    FAILED = 2

    @property
    def words(self) -> str:
        return ("finished", "never finished", "ended in an error")[self]


def completion_of(states: np.ndarray | State) -> np.ndarray:
    unfinished = (states == State.WAITING) | (states == State.OUTSTANDING)
    return np.where(states == State.FAILED, Completion.FAILED, unfinished).astype(np.uint8)
