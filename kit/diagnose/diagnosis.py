"""A run and what is concluded from it: all that a view is given."""

from __future__ import annotations

import os
from functools import cached_property
from pathlib import Path

from ..frameworks.purposes import classify_stack
from ..model.recording import Recording
from ..sources.paths import read_folder
from ..sources.rank_output import read_output
from ..verdict.verdict import Verdict
from .audit import LoggedValue, logged_values
from .judge import judge


class Diagnosis:
    def __init__(self, folder: Path, recording: Recording) -> None:
        self.folder, self.recording = folder, recording

    @classmethod
    def of(cls, folder: str | os.PathLike[str]) -> Diagnosis:
        """Open a run folder, several nodes' folders copied together, or a folder of Flight Recorder dumps."""
        path = Path(os.path.expanduser(folder))
        return cls(path, read_folder(path, classify_stack))

    @cached_property
    def verdict(self) -> Verdict:
        return judge(self.recording)

    @cached_property
    def values(self) -> list[LoggedValue]:
        return [value for attempt in self.recording.attempts for value in logged_values(attempt)]

    def output(self, rank: int) -> str:
        return read_output(self.folder, rank)
