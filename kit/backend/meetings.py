"""Meetings: all ranks exchange what they logged, and each works out the same results."""

from __future__ import annotations

import math
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import shared_metrics
from .book import Book
from .channel import Channel
from .entries import Declaration, Entry
from .errors import SafeLoggingError, name_ranks
from .progress import Progress
from .registry import Registry
from .values import OnDevice, Share, as_tensor, combine


class Point(IntEnum):
    WHEREVER_THE_OTHERS_ARE = 0
    """For a rank whose evaluation loop Lightning skips."""
    BEFORE_ON_TRAIN_BATCH_END = 1
    AFTER_ON_TRAIN_BATCH_END = 2
    END_OF_TRAINING_BATCHES = 3
    END_OF_EVALUATION_BATCHES = 4
    BEFORE_THE_MODULES_EPOCH_END_HOOK = 5
    AFTER_THE_MODULES_EPOCH_END_HOOK = 6
    END_OF_THE_EPOCH = 7


_LABELS = {point: point.name.lower().replace("_", " ").replace("modules", "module's") for point in Point}
_LABELS[Point.BEFORE_ON_TRAIN_BATCH_END] = "before on_train_batch_end"
_LABELS[Point.AFTER_ON_TRAIN_BATCH_END] = "after on_train_batch_end"
_LABELS[Point.WHEREVER_THE_OTHERS_ARE] = "skipped evaluation"
_STEP_POINTS = {Point.BEFORE_ON_TRAIN_BATCH_END, Point.AFTER_ON_TRAIN_BATCH_END}

# A rank's row is a header, then a value for each step key, then one of these for each step key.
_ABSENT, _NARROW, _WIDE = 0.0, 1.0, 2.0
_POINT, _HAS_NEWS, _HAS_EPOCH_VALUES, _VOTES, _HEADER = range(5)

EvaluationSteps = dict[int | None, dict[int, list[tuple[Entry, float, bool]]]]
"""Global step values, by dataloader and batch."""


class Outcome(NamedTuple):
    point: Point
    votes: int
    """The bits that any rank set."""
    evaluation_steps: EvaluationSteps


def _number(value: float | OnDevice) -> float:
    number = value.number if isinstance(value, OnDevice) else value
    assert number is not None
    return number


class Meetings:
    def __init__(self, channel: Channel, registry: Registry, progress: Progress, training: Book) -> None:
        self._channel = channel
        self._registry = registry
        self._progress = progress
        self._training = training
        self._step_entries: list[Entry | None] = []
        self._columns: dict[Entry, int] = {}
        self._masks: dict[str, Tensor] = {}
        self._lay_out()

    def attend(self, point: Point, book: Book, votes: int) -> Outcome:
        progress = self._progress
        progress.in_meeting = True
        has_epoch_values = point not in _STEP_POINTS and (
            bool(book.pending) or any(map(Entry.is_due, book.entries.values()))
        )
        while True:
            rows, headers = self._exchange_steps(point, has_epoch_values, votes)
            points = {Point(int(header[_POINT])) for header in headers}
            self._show_steps(rows)
            if point in _STEP_POINTS or not points & _STEP_POINTS:
                break
            # Another rank has more training batches, so this one keeps it company until it gets here.
            progress.meetings += 1
        steps: EvaluationSteps = {}
        if point not in _STEP_POINTS:
            point = self._agreed_point(points, headers)
            if any(header[_HAS_EPOCH_VALUES] for header in headers):
                steps = self._exchange_epoch(point, book)
        book.end_meeting()
        progress.end_meeting()
        for header in headers:
            votes |= int(header[_VOTES])
        return Outcome(point, votes, steps)

    @staticmethod
    def _agreed_point(points: set[Point], headers: list[list[float]]) -> Point:
        real = sorted(points - {Point.WHEREVER_THE_OTHERS_ARE})
        if len(real) > 1:
            sides = "; ".join(
                f"{name_ranks(rank for rank, header in enumerate(headers) if header[_POINT] == point)} "
                f"at '{_LABELS[point]}'"
                for point in real
            )
            raise SafeLoggingError(f"The ranks are at different points of the loop: {sides}.")
        return real[0] if real else Point.WHEREVER_THE_OTHERS_ARE

    def _exchange_steps(self, point: Point, has_epoch_values: bool, votes: int) -> tuple[Tensor, list[list[float]]]:
        label = _LABELS[point]
        while True:
            header = [float(point), float(bool(self._registry.news)), float(has_epoch_values), float(votes)]
            rows = self._channel.gather(label, header + self._step_row())
            headers = rows[:, :_HEADER].tolist()
            if not any(header[_HAS_NEWS] for header in headers):
                return rows, headers
            news = self._channel.gather_plain(label, self._registry.news)
            self._registry.learn([[Declaration.from_plain(plain) for plain in of_rank] for of_rank in news])
            self._lay_out()

    def _lay_out(self) -> None:
        ids = self._registry.step_ids
        self._step_entries = [self._registry.entries[id_] for id_ in ids]
        self._columns = {entry: column for column, entry in enumerate(self._step_entries) if entry is not None}
        reductions = [self._registry.declarations[id_].rule.reduce for id_ in ids]
        self._masks = {
            reduce: torch.tensor([other == reduce for other in reductions], device="cpu") for reduce in set(reductions)
        }

    def _step_row(self) -> list[float]:
        width, columns = len(self._step_entries), self._columns
        row: list[Any] = [_ABSENT] * (2 * width)
        on_device = []
        for entry in self._training.pending:
            column = columns.get(entry)
            if column is not None and entry.steps:
                row[column] = value = entry.steps[max(entry.steps)][-1]
                row[width + column] = _WIDE if entry.wide else _NARROW
                if type(value) is OnDevice:
                    on_device.append(column)
        if on_device:
            self._training.fetch_from_device(row[column] for column in on_device)
            for column in on_device:
                row[column] = _number(row[column])
        return row

    def _show_steps(self, rows: Tensor) -> None:
        width = len(self._step_entries)
        if not width:
            return
        values, kinds = rows[:, _HEADER : _HEADER + width], rows[:, _HEADER + width :]
        absent = kinds == _ABSENT
        results = values.sum(0)
        for reduce, mask in self._masks.items():
            if reduce == "mean":
                reduced = results / (len(rows) - absent.sum(0))
            elif reduce == "min":
                reduced = values.masked_fill(absent, math.inf).amin(0)
            elif reduce == "max":
                reduced = values.masked_fill(absent, -math.inf).amax(0)
            else:
                continue
            results = reduced if len(self._masks) == 1 else torch.where(mask, reduced, results)
        shown = [
            (entry, number, kind == _WIDE)
            for entry, number, kind in zip(self._step_entries, results.tolist(), kinds.amax(0).tolist(), strict=True)
            if kind and entry is not None
        ]
        if shown:
            self._training.show_steps(shown)
            self._training.report_steps((entry for entry, _, _ in shown), self._training.batch_index)

    def _exchange_epoch(self, point: Point, book: Book) -> EvaluationSteps:
        stepping = [] if book.training else [entry for entry in book.pending if entry.steps]
        last = [values[-1] for entry in stepping for values in entry.steps.values()]
        book.fetch_from_device(value for value in last if isinstance(value, OnDevice))
        shared = [entry for entry in book.entries.values() if entry.shared and entry.on_epoch]
        message = {
            "steps": [
                [entry.id, entry.wide, [[batch, _number(values[-1])] for batch, values in entry.steps.items()]]
                for entry in stepping
            ],
            "shares": [[entry.id, *entry.share()] for entry in shared if entry.logged_here and entry.metric is None],
            "metrics": [shared_metrics.status(entry) for entry in shared if entry.metric is not None],
        }
        messages = self._channel.gather_plain(_LABELS[point], message)
        self._show_epoch_values(book, messages)
        statuses = [[shared_metrics.Status(*status) for status in message["metrics"]] for message in messages]
        gather = partial(self._channel.gather_plain, _LABELS[point])
        shared_metrics.compute(book, self._registry, statuses, gather, last_chance=point is Point.END_OF_THE_EPOCH)
        return self._reduce_evaluation_steps(messages)

    def _show_epoch_values(self, book: Book, messages: list[Any]) -> None:
        shares: dict[int, list[Share]] = {}
        for message in messages:
            for id_, *share in message["shares"]:
                shares.setdefault(id_, []).append(Share(*share))
        for id_, of_key in shares.items():
            if (entry := self._registry.entries[id_]) is not None:
                book.show_epoch(entry, as_tensor(*combine(entry.reduce, of_key), entry.device))
                entry.agreed = True

    def _reduce_evaluation_steps(self, messages: list[Any]) -> EvaluationSteps:
        shares: dict[tuple[int, int], list[Share]] = {}
        for message in messages:
            for id_, wide, values in message["steps"]:
                for batch, number in values:
                    shares.setdefault((id_, batch), []).append(Share(number, 1, wide))
        steps: EvaluationSteps = {}
        for (id_, batch), of_step in sorted(shares.items()):
            if (entry := self._registry.entries[id_]) is not None:
                of_batch = steps.setdefault(entry.key.dataloader, {}).setdefault(batch, [])
                of_batch.append((entry, *combine(entry.reduce, of_step)))
        return steps
