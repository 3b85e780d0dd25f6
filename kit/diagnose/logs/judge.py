"""The verdict on a job's log."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ...format.launch import Outcome
from ...model.job_log import ErrorKind, JobLog, LogAttempt, Raised, Sign, TimedOut
from ...verdict.verdict import Verdict, name_ranks
from ..wording import count_findings, plural
from . import crashes, endings, mismatches, stalls
from .order import Earliest, stops
from .quotes import RERUN, LogConclusion, cite

LIMIT = "read from console output, which holds only what the ranks printed"


def judge_log(log: JobLog) -> Verdict:
    """The last attempt decides."""
    *earlier, last = log.attempts
    concluded = _conclude(last)
    verdict = Verdict(Outcome.UNKNOWN.value, ranks=last.world, trace_complete=False)
    if concluded:
        verdict.outcome, verdict.findings = concluded[0].value, [concluded[1]]
        verdict.missing_ranks = last.missing
    for number, attempt in enumerate(earlier, log.starts - len(earlier)):
        if failed := _conclude(attempt):
            headline = f"attempt {number} of {log.starts}: {failed[1].headline}"
            if concluded:
                verdict.findings.append(replace(failed[1], severity="warning", headline=headline))
            else:  # The job got over it.
                verdict.notes.append(headline)
    backends = {each.backend for each in last.all(TimedOut)}
    verdict.backend = "nccl" if "nccl" in backends else "gloo" if backends else ""
    verdict.device = "cuda" if verdict.backend == "nccl" else ""
    world = f", {'' if last.is_world_stated else 'at least '}{plural(last.world, 'rank')}" if last.world else ""
    found = count_findings(verdict.findings)
    verdict.summary = f"{plural(log.lines, 'line')} in {plural(len(log.files), 'log')}{world}, {found}"
    verdict.notes += [*([] if concluded else _no_failure(last)), LIMIT, *log.limits]
    if verdict.missing_ranks:
        verdict.notes.append(
            f"nothing from {name_ranks(last.missing)} is in the log, and nothing is concluded about them"
        )
    if log.starts > 1:
        verdict.notes.append(f"the ranks were started {log.starts} times, and the last attempt decides")
    return verdict


def _conclude(attempt: LogAttempt) -> LogConclusion | None:
    """The first rule that concludes anything names the root cause."""
    stopped = Earliest(stops(attempt))
    attempt = replace(
        attempt, events=[each for each in attempt.events if not (isinstance(each, TimedOut) and stopped.precedes(each))]
    )
    rules: list[Callable[[LogAttempt], LogConclusion | None]] = [
        endings.own_verdict,
        crashes.first_exception,
        mismatches.caught_mismatch,
        mismatches.watchdog_mismatch,
        mismatches.gloo_size_mismatch,
        crashes.first_kill,
        stalls.stall,
        endings.never_started,
        endings.cancelled,
        endings.stuck_watchdog,
        endings.lost_a_peer,
        endings.failed_silently,
        endings.interrupted,
    ]
    return next(filter(None, (rule(attempt) for rule in rules)), None)


def _no_failure(attempt: LogAttempt) -> list[str]:
    notes = ["the log shows no failure, which does not prove that the job ran to its end"]
    if folders := attempt.noted(Sign.OWN_FOLDER):
        return [*notes, f"ranktrace traced this job, and its run folder says more: {cite(folders[-1])}"]
    caught = [each for each in attempt.all(Raised) if each.kind is ErrorKind.OWN]
    notes += [f"the script seems to have caught this: {cite(each)}" for each in caught[-1:]]
    return [*notes, f"if it is hanging now, use `ranktrace attach PID`; to watch it from the start, {RERUN}"]
