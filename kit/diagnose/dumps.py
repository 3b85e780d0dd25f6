"""PyTorch Flight Recorder dumps as a source. They show the ranks' collectives, but not how any rank ended."""

from __future__ import annotations

from ..frameworks.purposes import classify_stack
from ..sources.flight_recorder import read_dumps
from ..sources.flight_recorder_files import load_dumps
from ..sources.paths import Inputs
from ..verdict.verdict import Verdict
from .judge import judge
from .source import Source


class DumpSource(Source):
    name = "dumps"

    @classmethod
    def read(cls, inputs: Inputs) -> Source | None:
        found = load_dumps(inputs.files)
        inputs.files = found.others
        inputs.refusals += [reason for _, reason in found.refused.values()]
        return cls(inputs.paths, read_dumps(found, classify_stack)) if found.dumps else None

    def judge(self) -> Verdict:
        verdict, attempt = judge(self.recording), self.recording.attempt
        # A rank that never came may write no dump. But if most ranks have none, they were probably just not kept.
        if len(attempt.missing) > len(attempt.traces):
            for finding in verdict.findings:
                if finding.kind == "stall":
                    finding.ranks = [rank for rank in finding.ranks if rank in attempt.traces]
        return verdict

    @property
    def title(self) -> str:
        return "Flight Recorder dumps"
