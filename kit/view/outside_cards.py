"""Cards for the exceptions that no rank's trace holds: a parent's, a child's before it joined, or one in a log."""

from __future__ import annotations

from ..diagnose.diagnosis import Diagnosis
from ..diagnose.endings import describe_failure
from ..diagnose.outside_ranks import has_users_line, outside_failures
from ..format.launch import Outcome
from ..model.collective import Failure
from ..model.job_log import JobLog, Raised
from ..privacy.scrubber import Scrubber
from ..verdict.verdict import Finding
from .layout import Layout
from .stacks import StackCard


def outside_cards(run: Diagnosis, layout: Layout) -> list[StackCard]:
    """At most one: the failure that the verdict blames, or one that may be why ranks wait for a missing one."""
    crash = next((each for each in run.raw_verdict.findings[:1] if each.kind == "crash"), None)
    if run.recording.log:
        return _from_log(run.recording.log, crash, run.scrubber) if crash else []
    failures = outside_failures(run.recording)
    if crash:
        on_lanes = [trace.exit.failure for trace in layout.attempt.traces.values()]
        if any(each and _is_blamed(each, crash) for each in on_lanes):
            return []
        return [_card(each, crash.ranks, run.scrubber) for each in failures if _is_blamed(each, crash)][:1]
    if run.verdict.outcome == Outcome.COMPLETED or not layout.attempt.missing:
        return []
    own = [each for each in failures if has_users_line(each)]
    return [_card(each, [] if each.rank is None else [each.rank], run.scrubber) for each in own[:1]]


def _is_blamed(failure: Failure, crash: Finding) -> bool:
    return crash.headline.endswith(describe_failure(failure, None))


def _card(failure: Failure, ranks: list[int], scrubber: Scrubber) -> StackCard:
    title, _, message = describe_failure(failure, None).partition(": ")
    when = "before it had joined a process group" if ranks else "in a process that was not one of the ranks"
    return StackCard(ranks, scrubber.line(title), [scrubber.quotation(message), when], stack=failure.stack, failed=True)


def _from_log(log: JobLog, crash: Finding, scrubber: Scrubber) -> list[StackCard]:
    cited = [(place.file, place.line) for place in crash.places[:1]]
    return [
        StackCard(
            list(crash.ranks), f"raised {each.name}", [scrubber.quotation(each.message)], stack=each.stack, failed=True
        )
        for attempt in reversed(log.attempts)
        for each in attempt.all(Raised)
        if f"raised {each.name.rpartition('.')[2]}" in crash.headline
        and each.rank in (None, *crash.ranks)
        and {(frame.file, frame.line) for frame in each.stack}.issuperset(cited)
    ][:1]
