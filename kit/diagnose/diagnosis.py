"""A run and what is concluded from it: all that a view is given."""

from __future__ import annotations

import copy
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from ..frameworks.purposes import classify_stack
from ..model.recording import Recording
from ..privacy.scrubber import Scrubber
from ..sources.paths import read_paths
from ..sources.rank_output import read_output
from ..verdict.verdict import Verdict
from .audit import LoggedValue, logged_values
from .dead_job import judge_dead_job
from .judge import judge
from .run_secrets import scrubber_for


class Diagnosis:
    """`more` are the other paths that the recording was read from."""

    def __init__(self, folder: Path, recording: Recording, more: Sequence[Path] = ()) -> None:
        self.folder, self.recording = folder, recording
        self.paths = [path.absolute() for path in (folder, *more)]

    @classmethod
    def of(cls, path: str | os.PathLike[str], *more: str | os.PathLike[str]) -> Diagnosis:
        """Open a run folder, its nodes' folders, or a dead job's logs and Flight Recorder dumps."""
        paths = [Path(os.path.expanduser(each)) for each in (path, *more)]
        return cls(paths[0], read_paths(paths, classify_stack), paths[1:])

    @cached_property
    def scrubber(self) -> Scrubber:
        """It knows the run's secrets, for which it reads the run's output."""
        return scrubber_for(self.paths, self.recording)

    def scrubbed_by(self, scrubber: Scrubber) -> Diagnosis:
        """The same run for a page, whose scrubber counts what it hides and may know other runs' secrets too."""
        other = copy.copy(self)
        other.raw_verdict, other.scrubber = self.raw_verdict, scrubber
        other.verdict = scrubber.data(self.raw_verdict)
        return other

    @cached_property
    def verdict(self) -> Verdict:
        """Without secrets, and so fit to print and to save."""
        return self.scrubber.data(self.raw_verdict)

    @cached_property
    def raw_verdict(self) -> Verdict:
        recording = self.recording
        return judge_dead_job(recording) if recording.log or recording.from_dumps else judge(recording)

    @cached_property
    def values(self) -> list[LoggedValue]:
        return [value for attempt in self.recording.attempts for value in logged_values(attempt)]

    def output(self, rank: int) -> str:
        if log := self.recording.log:  # Most of its lines do not say whose they are.
            return "".join(log.ends.values())
        return read_output(self.folder, rank)
