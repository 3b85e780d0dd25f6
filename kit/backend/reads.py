"""Reads of a key that was logged since the last meeting.

Any subset of ranks may read, so a read cannot be a collective. The reader asks the other ranks of the key's group,
and each one's mailbox thread answers as soon as that rank has logged the key too, or can no longer do so.
"""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from . import metric_objects
from .book import Book
from .channel import Channel
from .entries import Declaration, Entry
from .errors import SafeLoggingError, name_ranks
from .progress import Progress
from .registry import disagreement
from .values import OnDevice, Share, as_tensor, combine

_CHECK_FOR_FAILURE_S = 0.1
_QUIET_S = 0.25
"""A rank that has logged an epoch key may log it again in the same hook. This long without a call, it is done."""


@dataclass
class _Question:
    """Another rank's read."""

    number: int
    meetings: int
    backwards: int
    wants: list[dict[str, Any]]
    counts: list[int] = field(default_factory=list)
    quiet_since: float = 0.0
    told_blocked_in: int | None = None


@dataclass
class _Read:
    """This rank's read."""

    number: int
    answers: dict[int, dict[str, Any]] = field(default_factory=dict)
    blocking: dict[int, int] = field(default_factory=dict)
    """For each rank that waits for this one, the number of its read."""

    def is_answered_by(self, rank: int) -> bool:
        answer = self.answers.get(rank)
        # An early answer only counts if each of the two waits for the other: else that rank may yet log the key.
        return answer is not None and answer["blocked_in"] in (None, self.blocking.get(rank))


class Reads:
    def __init__(self, channel: Channel, progress: Progress, books: Mapping[str, Book]) -> None:
        self._channel = channel
        self._progress = progress
        self._books = books
        self._questions: dict[int, _Question] = {}
        self._read: _Read | None = None
        self._reads = 0
        channel.mailbox.handlers.update(ask=self._note_question, answer=self._note_answer)
        channel.mailbox.retry = self._answer_questions

    def settle(self, book: Book, steps: list[Entry], epochs: list[Entry]) -> None:
        """Show the global step value of `steps` and the global epoch value of `epochs`."""
        asked = [(entry, self._want(entry, on_step=True)) for entry in steps]
        asked += [(entry, self._want(entry, on_step=False)) for entry in epochs]
        for entry in epochs:
            entry.reads.append(len(entry.totals))
        parts = self._ask(asked)
        last = [entry.steps[max(entry.steps)][-1] for entry in steps]
        book.fetch_from_device(value for value in last if isinstance(value, OnDevice))
        shown = []
        for (entry, want), by_rank in zip(asked, parts, strict=True):
            entry.unread = False
            if entry.metric is not None:
                book.show_epoch(entry, self._merge_metric(entry, by_rank))
                entry.read_at = metric_objects.Fingerprint(entry.metric)
                continue
            on_step = want["batch"] is not None
            by_rank[self._channel.rank] = _step_share(entry, want) if on_step else entry.share()
            number, wide = combine(entry.reduce, [Share(*share) for _, share in sorted(by_rank.items())])
            if on_step:
                shown.append((entry, number, wide))
            else:
                book.show_epoch(entry, as_tensor(number, wide, entry.device))
        book.show_steps(shown)

    def _want(self, entry: Entry, on_step: bool) -> dict[str, Any]:
        batch = max(entry.steps) if on_step else None
        count = len(entry.totals if batch is None else entry.steps[batch])
        return {
            "declaration": entry.declaration,
            "place": entry.place if entry.unread else self._progress.locate(),
            "batch": batch,
            "count": count,
            "in_turn": count == 1 + (entry.reads[-1] if entry.reads else 0),
            "closed": entry.closed and entry.key.dataloader is not None,
        }

    def _merge_metric(self, entry: Entry, by_rank: dict[int, Any]) -> Any:
        assert entry.metric is not None
        states = {rank: metric_objects.from_plain(plain, entry.metric.device) for rank, plain in by_rank.items()}
        states[self._channel.rank] = entry.state_to_compute() or metric_objects.copy_state(entry.metric)
        return metric_objects.compute_merged(entry.metric, [states[rank] for rank in sorted(states)])

    def _ask(self, asked: list[tuple[Entry, dict[str, Any]]]) -> list[dict[int, Any]]:
        """For each want, the parts of the other ranks that have one."""
        channel, progress = self._channel, self._progress
        positions = {
            rank: of_rank
            for rank in range(channel.size)
            if rank != channel.rank
            and (of_rank := [position for position, (entry, _) in enumerate(asked) if entry.rule.includes(rank)])
        }
        self._reads += 1
        read = self._read = _Read(self._reads)
        if channel.observer is not None:
            channel.observer.read_began(tuple(entry.key.name for entry, _ in asked), tuple(positions))
        succeeded = False
        try:
            for rank, of_rank in positions.items():
                wants = [asked[position][1] for position in of_rank]
                channel.mailbox.send(rank, "ask", [read.number, progress.meetings, progress.backwards, wants])
            self._wait(read, positions, [entry for entry, _ in asked])
            succeeded = True
        finally:
            self._read = None
            if channel.observer is not None:
                channel.observer.wait_ended(succeeded)
        parts: list[dict[int, Any]] = [{} for _ in asked]
        for rank, of_rank in positions.items():
            answer = read.answers[rank]
            if "error" in answer:
                raise SafeLoggingError(answer["error"])
            for position, part in zip(of_rank, answer["parts"], strict=True):
                if part is not None:
                    parts[position][rank] = part
        return parts

    def _wait(self, read: _Read, positions: dict[int, list[int]], entries: list[Entry]) -> None:
        channel = self._channel
        seconds = channel.timeout.total_seconds()
        deadline = time.monotonic() + seconds
        while not channel.mailbox.wait_for(lambda: all(map(read.is_answered_by, positions)), _CHECK_FOR_FAILURE_S):
            if failure := channel.failure():
                raise SafeLoggingError(failure)
            if channel.mailbox.error is None and time.monotonic() < deadline:
                continue
            missing = [rank for rank in positions if not read.is_answered_by(rank)]
            keys = ", ".join(dict.fromkeys(str(entries[at].key) for rank in missing for at in positions[rank]))
            if channel.mailbox.error is not None:
                message = f"SafeLogging lost contact with {name_ranks(missing)} while reading {keys}."
                raise SafeLoggingError(message) from channel.mailbox.error
            raise SafeLoggingError(
                f"Rank {channel.rank} read the metrics just after logging {keys}, and waited {seconds:g} s for "
                f"{name_ranks(missing)} to log the same or to leave the hook. Log the key on every rank, or read it "
                "in a later hook."
            )

    # The rest runs on the mailbox thread.

    def _note_question(self, sender: int, body: Any) -> None:
        self._questions[sender] = _Question(*body)

    def _note_answer(self, sender: int, answer: Any) -> None:
        read = self._read
        if read is not None and read.number == answer["number"] and not read.is_answered_by(sender):
            read.answers[sender] = answer

    def _answer_questions(self) -> bool:
        for rank, question in list(self._questions.items()):
            if question.meetings < self._progress.meetings or self._try_to_answer(rank, question):
                del self._questions[rank]
        return bool(self._questions)

    def _try_to_answer(self, rank: int, question: _Question) -> bool:
        if question.meetings > self._progress.meetings:
            return False
        read = self._read
        answer: dict[str, Any] = {"number": question.number, "blocked_in": None}
        try:
            wants = [(self._entry_for(rank, want), want) for want in question.wants]
            counts = [len(entry.totals) if entry else 0 for entry, _ in wants]
            if counts != question.counts:
                question.counts, question.quiet_since = counts, time.monotonic()
            if not all(self._is_ready(question, want) for want in question.wants):
                if read is None or question.told_blocked_in == read.number or read.is_answered_by(rank):
                    return False
                answer["blocked_in"] = question.told_blocked_in = read.number
            # Looked up again: the key may have been logged between the look above and leaving the hook.
            answer["parts"] = [self._part(self._entry_for(rank, want), want) for want in question.wants]
        except SafeLoggingError as error:
            answer["error"] = str(error)
        self._channel.mailbox.send(rank, "answer", answer)
        if read is None or answer["blocked_in"] is None:
            return True
        read.blocking[rank] = question.number
        return False

    def _entry(self, want: dict[str, Any]) -> Entry | None:
        key = Declaration.from_plain(want["declaration"]).key
        return self._books[key.loop].entries.get(key)

    def _entry_for(self, rank: int, want: dict[str, Any]) -> Entry | None:
        entry, rule = self._entry(want), Declaration.from_plain(want["declaration"]).rule
        if entry is not None and entry.rule != rule:
            sides = sorted([(rank, rule), (self._channel.rank, entry.rule)], key=lambda side: side[0])
            raise disagreement(entry.key, {rule: [rank] for rank, rule in sides})
        return entry

    def _is_ready(self, question: _Question, want: dict[str, Any]) -> bool:
        progress = self._progress
        # A rank that has begun a backward pass ahead of the reader cannot go on without it.
        if progress.in_meeting or progress.backwards > question.backwards or progress.has_passed(want["place"]):
            return True
        entry = self._entry(want)
        if entry is None:
            return False
        if want["batch"] is not None:
            return len(entry.steps.get(want["batch"], ())) >= want["count"]
        if want["closed"]:
            return False
        quiet = time.monotonic() - question.quiet_since > _QUIET_S
        if entry.metric is not None:
            return entry.pending or (entry.is_stale() and (quiet or bool(entry.reads)))
        if entry.reads and entry.reads[-1] >= want["count"]:
            return True
        return quiet and (len(entry.totals) >= want["count"] or entry.reads[-1:] == [len(entry.totals)])

    def _part(self, entry: Entry | None, want: dict[str, Any]) -> Any:
        key, rule, _, attribute = Declaration.from_plain(want["declaration"])
        if rule.reduce == "metric":
            book, metric = self._books[key.loop], entry.metric if entry is not None else None
            if metric is None:
                metric = book.stock.find_metric(attribute)
            try:
                if metric is None:
                    raise SafeLoggingError(f"the module has no Metric at {attribute!r}")
                logged = entry is not None and entry.logged_here
                saved = entry.state_to_compute() if entry and logged else book.state_before_reset(metric)
                return metric_objects.to_plain(saved or metric_objects.copy_state(metric))
            except SafeLoggingError as error:
                raise SafeLoggingError(
                    f"The Metric logged as {key} cannot be read before its hook ends: on rank {self._channel.rank}, "
                    f"{error}. Read it in a later hook."
                ) from None
        if entry is None or not entry.logged_here:
            return None
        if want["batch"] is not None:
            return _step_share(entry, want)
        return _epoch_share(entry, want)


def _step_share(entry: Entry, want: dict[str, Any]) -> Share | None:
    """The call that pairs with the reader's, even if this rank has logged the key again since."""
    values = entry.steps.get(want["batch"], [])[: want["count"]]
    if not values:
        return None
    value = values[-1]
    return Share(value.fetch_from_thread() if isinstance(value, OnDevice) else value, 1, entry.wide)


def _epoch_share(entry: Entry, want: dict[str, Any]) -> Share:
    if not entry.totals:
        return entry.share()
    at_own_reads = [count for count in entry.reads if count >= want["count"]]
    if at_own_reads:
        return entry.totals[at_own_reads[0] - 1]
    return entry.totals[: want["count"]][-1] if want["in_turn"] else entry.totals[-1]
