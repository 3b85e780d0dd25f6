"""Cards for the exceptions that no rank's trace holds: a parent's, a child's before it joined, or one in a log."""

from __future__ import annotations

from ...diagnose.endings import failure_words
from ...diagnose.outside_ranks import has_users_line, outside_failures
from ...diagnosis import Diagnosis
from ...format.launch import Outcome
from ...model.collective import Failure
from ...privacy.scrubber import Scrubber
from ...verdict.kinds import CRASH
from ...verdict.verdict import Finding
from ..timeline.layout import Layout
from .stack_cards import StackCard


def outside_cards(run: Diagnosis, layout: Layout) -> list[StackCard]:
    """At most one: the failure that the verdict blames, or one that may be why ranks wait for a missing one."""
    crash = next((first for first in run.raw_verdict.findings[:1] if first.declaration is CRASH), None)
    if printed := run.printed_failures:
        return _from_log(printed, crash, run.scrubber) if crash else []
    failures = outside_failures(run.recording)
    if crash:
        on_lanes = [trace.exit.failure for trace in layout.attempt.traces.values()]
        if any(failure and _is_blamed(failure, crash) for failure in on_lanes):
            return []
        return [_card(failure, crash.ranks, run.scrubber) for failure in failures if _is_blamed(failure, crash)][:1]
    if run.verdict.outcome == Outcome.COMPLETED or not layout.attempt.missing:
        return []
    own = [failure for failure in failures if has_users_line(failure)]
    return [_card(failure, [] if failure.rank is None else [failure.rank], run.scrubber) for failure in own[:1]]


def _is_blamed(failure: Failure, crash: Finding) -> bool:
    return (failure.kind, failure.message) == (crash.facts.error, crash.facts.error_message)


def _card(failure: Failure, ranks: list[int], scrubber: Scrubber) -> StackCard:
    title, message = failure_words(failure, None)
    when = "before it had joined a process group" if ranks else "in a process that was not one of the ranks"
    return StackCard(ranks, scrubber.line(title), [scrubber.quotation(message), when], stack=failure.stack, failed=True)


def _from_log(printed: list[Failure], crash: Finding, scrubber: Scrubber) -> list[StackCard]:
    cited = {(place.file, place.line) for place in crash.places[:1]}
    for failure in printed:
        is_blamed = failure.kind and failure.kind == crash.facts.error and failure.rank in (None, *crash.ranks)
        if is_blamed and cited <= {(frame.file, frame.line) for frame in failure.stack}:
            message = scrubber.quotation(failure.message)
            return [StackCard(list(crash.ranks), f"raised {failure.kind}", [message], stack=failure.stack, failed=True)]
    return []
