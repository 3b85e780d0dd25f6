"""Meetings: all ranks exchange what they logged, and each works out the same results."""

from __future__ import annotations

import math
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import metric_objects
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
_POINT, _HAS_NEWS, _HAS_EPOCH_VALUES, _VOTE, _HEADER = range(5)

EvaluationSteps = dict[int | None, dict[int, list[tuple[Entry, float, bool]]]]
"""Global step values, by dataloader and batch."""


class Outcome(NamedTuple):
    point: Point
    vote: bool
    """Whether any rank voted yes."""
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

    def attend(self, point: Point, book: Book, vote: bool = False) -> Outcome:
        progress = self._progress
        progress.in_meeting = True
        has_epoch_values = point not in _STEP_POINTS and self._has_epoch_values(book)
        while True:
            rows, headers = self._exchange_steps(point, has_epoch_values, vote)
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
        return Outcome(point, any(header[_VOTE] for header in headers), steps)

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

    def _exchange_steps(self, point: Point, has_epoch_values: bool, vote: bool) -> tuple[Tensor, list[list[float]]]:
        label = _LABELS[point]
        while True:
            header = [float(point), float(bool(self._registry.news)), float(has_epoch_values), float(vote)]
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

    @staticmethod
    def _has_epoch_values(book: Book) -> bool:
        return bool(book.pending) or any(Meetings._is_due(entry) for entry in book.entries.values())

    @staticmethod
    def _is_due(entry: Entry) -> bool:
        """Whether this rank has something that the key's shown epoch value lacks."""
        if not entry.shared or not entry.on_epoch:
            return False
        if entry.reduce == "metric":
            return entry.is_stale() or (entry.logged_here and entry.fingerprint is None)
        return entry.logged_here and (entry.pending or not entry.agreed)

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
            "metrics": [
                [entry.id, self._is_due(entry), entry.has_data()] for entry in shared if entry.metric is not None
            ],
        }
        messages = self._channel.gather_plain(_LABELS[point], message)
        self._show_epoch_values(book, messages)
        self._compute_metrics(point, book, messages)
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

    def _compute_metrics(self, point: Point, book: Book, messages: list[Any]) -> None:
        """Each compute issues the metric's own collectives, so every rank of its group computes, in one order."""
        flags = [flag for message in messages for flag in message["metrics"]]
        due = {id_ for id_, is_due, _ in flags if is_due}
        if not due:
            return
        holders = [{id_ for id_, _, _ in message["metrics"]} for message in messages]
        declarations = self._registry.declarations
        with_data = {id_ for id_, _, has_data in flags if has_data}
        if any(
            id_ not in held and declarations[id_].rule.includes(rank)
            for id_ in due
            for rank, held in enumerate(holders)
        ):
            with_data |= self._find_metrics(point, book, due)
        if point is not Point.END_OF_THE_EPOCH:
            due &= with_data  # It may yet be updated in an epoch-end hook, and some metrics raise when empty.
        order = sorted(due, key=lambda id_: (declarations[id_].key.name, declarations[id_].key.dataloader or 0, id_))
        computed = [entry for id_ in order if (entry := self._registry.entries[id_]) is not None]
        current = [entry for entry in book.metrics if entry.fingerprint is not None and not entry.is_stale()]
        for entry in computed:
            assert entry.metric is not None
            book.show_epoch(entry, metric_objects.compute(entry.metric, entry.state_to_compute(), together=True))
        # Two keys may share a metric, and computing it for one must not make the other look stale.
        for entry in computed + current:
            assert entry.metric is not None
            entry.fingerprint = metric_objects.Fingerprint(entry.metric)

    def _find_metrics(self, point: Point, book: Book, due: set[int]) -> set[int]:
        """Look up the metrics that only other ranks have logged. Returns those that have data on such a rank."""
        missing, with_data = [], []
        for id_ in sorted(due):
            entry = self._registry.entries[id_]
            if entry is not None and entry.metric is None:
                entry.metric = book.stock.find_metric(entry.declaration.attribute)
                if entry.metric is None:
                    missing.append(id_)
                elif entry.has_data():
                    with_data.append(id_)
        found = self._channel.gather_plain(_LABELS[point], [missing, with_data])
        lacking = {id_ for missing, _ in found for id_ in missing}
        if lacking:
            id_ = min(lacking)
            key, _, _, attribute = self._registry.declarations[id_]
            ranks = name_ranks(rank for rank, (missing, _) in enumerate(found) if id_ in missing)
            raise SafeLoggingError(
                f"The Metric logged as {key} syncs when it is computed, but the module has no Metric at {attribute!r} "
                f"on {ranks}. Create it on every rank, or pass it sync_on_compute=False."
            )
        return {id_ for _, with_data in found for id_ in with_data}
