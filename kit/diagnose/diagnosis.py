"""A run and what is concluded from it: all that a view is given."""

from __future__ import annotations

import os
from functools import cached_property
from pathlib import Path

from ..frameworks.purposes import classify_stack
from ..model.recording import Recording
from ..sources.paths import read_paths
from ..sources.rank_output import read_output
from ..verdict.verdict import Verdict
from .audit import LoggedValue, logged_values
from .dead_job import judge_dead_job
from .judge import judge
from .run_secrets import learn_secrets_of


class Diagnosis:
    def __init__(self, folder: Path, recording: Recording) -> None:
        self.folder, self.recording = folder, recording
        learn_secrets_of(folder, recording)

    @classmethod
    def of(cls, path: str | os.PathLike[str], *more: str | os.PathLike[str]) -> Diagnosis:
        """Open a run folder, its nodes' folders, or a dead job's logs and Flight Recorder dumps."""
        paths = [Path(os.path.expanduser(each)) for each in (path, *more)]
        return cls(paths[0], read_paths(paths, classify_stack))

    @cached_property
    def verdict(self) -> Verdict:
        recording = self.recording
        return judge_dead_job(recording) if recording.log or recording.from_dumps else judge(recording)

    @cached_property
    def values(self) -> list[LoggedValue]:
        return [value for attempt in self.recording.attempts for value in logged_values(attempt)]

    def output(self, rank: int) -> str:
        if log := self.recording.log:  # Most of its lines do not say whose they are.
            return "".join(log.ends.values())
        return read_output(self.folder, rank)
