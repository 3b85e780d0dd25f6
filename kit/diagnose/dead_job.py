"""The verdict on a job that was not traced, from its Flight Recorder dumps, its log, or both."""

from __future__ import annotations

from dataclasses import replace

from ..format.launch import Outcome
from ..model.recording import Recording
from ..verdict.verdict import Verdict
from .judge import judge
from .logs.judge import judge_log


def judge_dead_job(recording: Recording) -> Verdict:
    if not recording.log:
        return _judge_dumps(recording)
    from_log = judge_log(recording.log)
    if not recording.from_dumps:
        return from_log
    from_dumps = _judge_dumps(recording)
    main, other, name = (
        (from_log, from_dumps, "dumps") if _log_leads(from_log, from_dumps) else (from_dumps, from_log, "log")
    )
    notes = [f"from the {name} alone: {finding.headline}" for finding in other.findings[:1]]
    return replace(main, notes=[*main.notes, *notes])


def _judge_dumps(recording: Recording) -> Verdict:
    """A rank that never came may write no dump. But if most ranks have none, they were probably just not kept."""
    verdict, attempt = judge(recording), recording.attempt
    if len(attempt.missing) > len(attempt.traces):
        for finding in verdict.findings:
            if finding.kind == "stall":
                finding.ranks = [rank for rank in finding.ranks if rank in attempt.traces]
    return verdict


def _log_leads(from_log: Verdict, from_dumps: Verdict) -> bool:
    """Dumps know more about collectives, if every rank wrote one. Only the log shows a crash, or how the job ended."""
    if not from_log.findings:
        return False
    if not any(finding.severity == "error" for finding in from_dumps.findings):
        return True
    if from_log.outcome == Outcome.CRASHED:
        return bool(from_log.findings[0].ranks)
    knows_more = from_log.outcome == Outcome.DEADLOCK or bool(from_log.findings[0].ranks)
    return knows_more and bool(from_dumps.missing_ranks) and from_dumps.outcome != Outcome.DEADLOCK
